//! A VM with one site. A receiver is its own class, and each class's method has two versions.

use std::sync::Arc;

use picache::model::loom::sync::Mutex;
use picache::model::loom::sync::atomic::{AtomicUsize, Ordering};
use picache::model::loom::thread::JoinHandle;
use picache::{
    Action, Attachment, Code, CodePtr, Engine, Family, FamilyBuilder, Key, Scope, Sequence, Site,
    SiteOptions, model,
};

pub const SELECTOR: u64 = 7;
pub const OLD: usize = 0;
pub const NEW: usize = 1;
const CLASSES: u64 = 4;

/// How calls reach the site, and what its word then points to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Entry,
    Call,
    /// An attached jump, which goes through a thunk.
    TailCall,
    /// A tail call that is patched in place.
    Jump,
    /// An attached call to a block of code, so that a lone guard goes in that block's prefix.
    Prefix,
    /// A bound, attached call to a block of code, which needs no stub.
    Direct,
}

pub const GUARDED_WAYS: [Way; 4] = [Way::Entry, Way::Call, Way::TailCall, Way::Prefix];
pub const WAYS: [Way; 5] = [Way::Entry, Way::Call, Way::TailCall, Way::Prefix, Way::Direct];

pub fn check_each<const N: usize>(ways: [Way; N], model: fn(Way)) {
    for way in ways {
        println!("by {way:?}");
        model::check(move || model(way));
    }
}

/// A block of the VM's code with `bytes` in it, not yet published.
pub fn block(engine: &Engine, bytes: &[u8]) -> Code {
    let mut code = engine.allocate(bytes.len()).unwrap();
    code.write(0, bytes).unwrap();
    code
}

/// A way into a site.
pub struct Door {
    pub address: CodePtr,
    pub attachment: Option<Attachment>,
    pub code: Option<Code>,
}

impl Door {
    pub fn new(site: &Site, way: Way) -> Door {
        let sequence = match way {
            Way::Entry => {
                return Door { address: site.entry().unwrap(), attachment: None, code: None };
            }
            // A gate is a bare jump, which can be attached only through a thunk.
            Way::TailCall => Sequence::gate(0),
            Way::Jump => Sequence::tail_call_for(site.family(), 0),
            Way::Call | Way::Prefix | Way::Direct => Sequence::call(0),
        };
        let code = block(site.family().engine(), sequence.bytes());
        let attachment = site.attach(&code, sequence.branch_offset()).unwrap();
        let start = code.publish().unwrap().as_ptr();
        let address = start.wrapping_add(sequence.branch_offset()).into();
        Door { address, attachment: Some(attachment), code: Some(code) }
    }
}

pub fn call(address: CodePtr, receiver: u64) -> Action {
    // SAFETY: the models' keys load nothing, and each model keeps its engine until it has joined
    // its threads.
    unsafe { model::call(address, &[receiver]) }
}

/// Whether any of the site's patch points goes to the cold stub.
pub fn is_cold(site: &Site) -> bool {
    site.dump().contains("goes to the cold stub")
}

pub fn is_on_trial(site: &Site) -> bool {
    site.dump().contains("on trial")
}

pub struct Vm {
    pub engine: Engine,
    pub family: Family,
    pub site: Site,
    address: CodePtr,
    door: std::sync::Mutex<Option<Door>>,
    /// By class and version.
    methods: Vec<[Action; 2]>,
    /// The code of class 0's methods, by version, if the way needs them to be blocks.
    blocks: std::sync::Mutex<Vec<Code>>,
    version: Arc<AtomicUsize>,
    /// Held by a thread that is between safepoints.
    running: Mutex<()>,
}

impl Vm {
    /// The site has already seen `classes`. It is attached after that, and so has a stub of its own.
    pub fn new(way: Way, classes: &[u64]) -> Arc<Vm> {
        Vm::with(way, SiteOptions::new(), classes)
    }

    pub fn with(way: Way, options: SiteOptions, classes: &[u64]) -> Arc<Vm> {
        Vm::in_engine(Engine::new().unwrap(), |family| family, way, options, classes)
    }

    /// `configure` sets the family's options.
    pub fn in_engine(
        engine: Engine,
        configure: fn(FamilyBuilder) -> FamilyBuilder,
        way: Way,
        options: SiteOptions,
        classes: &[u64],
    ) -> Arc<Vm> {
        let method =
            |class: u64, version: u64| Action::call((0x1000 * version + 16 * class) as *const u8);
        let mut methods: Vec<_> = (0..CLASSES).map(|it| [method(it, 1), method(it, 2)]).collect();
        let mut blocks = Vec::new();
        if matches!(way, Way::Prefix | Way::Direct) {
            blocks.extend([OLD, NEW].map(|_| block(&engine, Code::landing_pad())));
            methods[0] = [OLD, NEW].map(|it| Action::call(blocks[it].publish().unwrap()));
        }

        let version = Arc::new(AtomicUsize::new(OLD));
        let (table, current) = (methods.clone(), Arc::clone(&version));
        // Relaxed, so that only the engine orders a redefinition before the misses that follow it.
        let family = engine.family(Key::arg(0), move |miss| {
            table[miss.key() as usize][current.load(Ordering::Relaxed)]
        });
        let family = configure(family).build().unwrap();
        let options = if way == Way::Direct { options.bound() } else { options };
        let site = family.site_with(SELECTOR, options).unwrap();
        for &class in classes {
            site.lookup(class);
        }
        let door = Door::new(&site, way);
        let (address, door, blocks) = (door.address, Some(door).into(), blocks.into());
        let running = Mutex::new(());
        Arc::new(Vm { engine, family, site, address, door, methods, blocks, version, running })
    }

    pub fn spawn(self: &Arc<Vm>, body: impl FnOnce(&Vm) + Send + 'static) -> JoinHandle<()> {
        let vm = Arc::clone(self);
        model::spawn(move || body(&vm))
    }

    pub fn method(&self, class: u64, version: usize) -> Action {
        self.methods[class as usize][version]
    }

    /// Checks that `action` is one of these versions of the class's method.
    #[track_caller]
    pub fn expect(&self, action: Action, class: u64, versions: &[usize]) {
        let is_right = versions.iter().any(|&version| action == self.method(class, version));
        assert!(is_right, "wrong method: {action:?} for class {class}, not version {versions:?}");
    }

    #[track_caller]
    pub fn call(&self, class: u64, versions: &[usize]) {
        self.expect(call(self.address, class), class, versions);
    }

    /// Runs `work`, which a grace period waits for.
    pub fn between_safepoints(&self, work: impl FnOnce()) {
        let _running = self.running.lock().unwrap();
        work();
    }

    /// Checks that the site has the class's method, so that a call does not ask the resolver.
    #[track_caller]
    pub fn call_cached(&self, class: u64, version: usize) {
        let misses = self.engine.stats().misses;
        self.call(class, &[version]);
        assert_eq!(self.engine.stats().misses, misses, "class {class} was not cached");
    }

    #[track_caller]
    pub fn look_up(&self, class: u64, versions: &[usize]) {
        self.expect(self.site.lookup(class), class, versions);
    }

    pub fn redefine(&self) {
        self.version.store(NEW, Ordering::Relaxed);
    }

    pub fn invalidate(&self, class: u64) {
        self.family.invalidate(Scope::pair(SELECTOR, class)).unwrap();
    }

    /// Ends stale fetches, so that the checks after a race do not multiply its runs.
    pub fn settle(&self) {
        drop(self.engine.epoch().unwrap());
    }

    /// Takes an epoch, waits out the grace period, runs `meanwhile`, and reclaims.
    pub fn reclaim(&self, meanwhile: impl FnOnce()) {
        let epoch = self.engine.epoch().unwrap();
        drop(self.running.lock().unwrap());
        meanwhile();
        // SAFETY: a thread that races with this holds `running` for each of its calls.
        unsafe { self.engine.reclaim(epoch) }.unwrap();
    }

    /// Reclaims this many times, since that is how caches measure time.
    pub fn pass_rounds(&self, rounds: usize) {
        for _ in 0..rounds {
            self.reclaim(|| ());
        }
    }

    pub fn take_door(&self) -> Door {
        self.door.lock().unwrap().take().unwrap()
    }

    pub fn take_old_block(&self) -> Code {
        self.blocks.lock().unwrap().remove(OLD)
    }
}
