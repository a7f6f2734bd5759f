//! The oracle: a family's classes, their objects, and a plain table of their methods.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use picache::{
    Action, ActionKind, Answer, Case, Code, CodePtr, Family, Handler, Key, SiteOptions, Tables,
};
use picache_testkit::classes::{ClassLayout, Classes, KeyFormat};
use picache_testkit::port::Method as Function;

use crate::call;
use crate::collection::Words;
use crate::guard::Guard;
use crate::handlers::Recipe;
use crate::names::Vocabulary;
use crate::vm::{Dice, Pool};

/// More than any site's limit.
pub const CLASSES: usize = 24;
pub const TOKENS: u64 = 6;
const FIELDS: usize = 4;
pub const FIELDS_START: i32 = 8;
/// Where a class can be. Half are empty.
const PLACES: usize = 2 * CLASSES;
/// Where keys start at zero, its objects are told by their address and have no class word.
const IMMEDIATE_CLASS: usize = 1;

extern "C-unwind" fn native<const N: u64>(receiver: u64, argument: u64) -> u64 {
    let result = (receiver ^ argument.rotate_left(17)).wrapping_mul(2 * N + 3);
    call::reach_callee(result);
    result
}

const NATIVES: [Function; 6] =
    [native::<0>, native::<1>, native::<2>, native::<3>, native::<4>, native::<5>];

#[derive(Clone, Copy, Debug)]
pub struct Method {
    pub action: Action,
    pub once: bool,
    /// Its selector is *sealed*: every class has this same method, which depends on a token.
    pub is_for_every_receiver: bool,
    /// A bit for each token that it depends on.
    tokens: u8,
}

impl Method {
    pub fn depends_on(self, token: u64) -> bool {
        self.tokens >> token & 1 == 1
    }

    pub fn answer(self, table: &Table) -> Answer {
        let tokens = (0..TOKENS).filter(|&token| self.depends_on(token));
        let mut tokens = tokens.map(|token| table.token_word(token));
        let answer = if self.is_for_every_receiver {
            self.action.for_every_receiver(tokens.next().expect("a sealed method has a token"))
        } else if self.once {
            self.action.once()
        } else {
            self.action.into()
        };
        tokens.fold(answer, Answer::depends_on)
    }
}

#[repr(C)]
struct Object {
    class: Cell<u64>,
    /// At [`FIELDS_START`]. Handlers store to them.
    fields: Cell<Fields>,
}

pub type Fields = [u64; FIELDS];

pub struct Table {
    /// `None` while the VM holds the family only through its sites and attachments.
    pub handle: RefCell<Option<Family>>,
    /// The methods that have a block of code each.
    pub compiled: Pool<Code>,
    pub guard: Guard,
    /// Its family has recovery on.
    pub recovers: bool,
    /// Its family's, which is zero if there is none.
    pub relink_limit: u8,
    /// The words that a minor collection has said are old.
    pub old_words: RefCell<Words>,
    /// The words that a relocation under way is giving it.
    pub next_vocabulary: RefCell<Option<Vocabulary>>,
    pub handlers: RefCell<Vec<(Handler, Recipe)>>,
    /// Its family's resolver holds this too.
    pub identity: Arc<()>,
    /// The miss entries, cold stubs and handlers, which a family keeps. Known only if the plan has direct calls only.
    pub lasting_stub_bytes: Cell<u64>,
    /// The key of the first place, if keys are offsets rather than addresses.
    compressed_from: Option<u64>,
    vocabulary: RefCell<Vocabulary>,
    /// By selector, then by class.
    methods: RefCell<Vec<Method>>,
    classes: Classes,
    /// Two of each class, so that a resolver can move its receiver.
    objects: Vec<[Object; 2]>,
}

impl Table {
    /// Its methods are blank until the family has handlers for [`define_all`](Self::define_all).
    pub fn new(dice: &Dice, selectors: usize, guard: Guard) -> Table {
        // Few choices, so that families share selectors.
        let (first, stride) = dice.pick(&[(0, 1), (0x7f00_0000_0000, 8), (1 << 63, 1 << 32)]);
        let blank = Method {
            action: Action::constant(0),
            once: false,
            is_for_every_receiver: false,
            tokens: 0,
        };
        let layout = ClassLayout { vtable_slots: selectors, interfaces: 2, itable_first: true };
        // With these the keys lie on both sides of a limit, so that one that moves may change width.
        let across = |limit: u64| Some(limit - (layout.words() * PLACES / 3) as u64);
        let compressed_from =
            dice.pick(&[None, None, Some(0), Some(0), across(1 << 31), across(1 << 32)]);
        let format = match compressed_from {
            Some(first) => KeyFormat::Compressed { first, shift: 3 },
            None => KeyFormat::Address,
        };
        let classes = Classes::new(layout, format, CLASSES, layout.even_places(PLACES, 0));
        let names = (0..selectors.max(guard.seconds()) as u64).map(|index| first + index * stride);
        let vocabulary = Vocabulary {
            keys: (0..CLASSES).map(|class| classes.key(class)).collect(),
            selectors: names.collect(),
            tokens: (0..TOKENS).collect(),
            interfaces: (1..=3).collect(),
        };
        let object = || Object {
            class: Cell::new(u64::MAX),
            fields: Cell::new([(); FIELDS].map(|()| dice.word())),
        };
        let table = Table {
            handle: RefCell::default(),
            compiled: Pool::default(),
            guard,
            recovers: !dice.one_in(4),
            relink_limit: dice.pick(&[0, 1, 3, 16]),
            old_words: RefCell::default(),
            next_vocabulary: RefCell::default(),
            handlers: RefCell::default(),
            identity: Arc::default(),
            lasting_stub_bytes: Cell::new(0),
            compressed_from,
            vocabulary: RefCell::new(vocabulary),
            methods: RefCell::new(vec![blank; selectors * CLASSES]),
            classes,
            objects: (0..CLASSES).map(|_| [object(), object()]).collect(),
        };
        table.rename(table.vocabulary());
        table
    }

    pub fn vocabulary(&self) -> Vocabulary {
        self.vocabulary.borrow().clone()
    }

    /// Moves the classes to their new keys, and tells their objects.
    pub fn rename(&self, vocabulary: Vocabulary) {
        self.vocabulary.replace(vocabulary);
        let places = (0..CLASSES).map(|class| self.classes.place_at(self.key(class)));
        self.classes.move_to(&Vec::from_iter(places));
        for class in 0..CLASSES {
            self.write_itable(class);
            if !self.is_immediate(class) {
                self.objects[class].iter().for_each(|object| object.class.set(self.key(class)));
            }
        }
    }

    /// A key that a class could have.
    pub fn any_place(&self, dice: &Dice) -> u64 {
        self.classes.key_of_place(dice.below(PLACES))
    }

    /// Interface 0 has the even selectors. Interface 1, which some classes lack, has the odd ones.
    pub fn interface_of(selector: usize) -> usize {
        selector % 2
    }

    pub fn has_interface(class: usize, selector: usize) -> bool {
        Table::interface_of(selector) == 0 || class % 7 != 6
    }

    fn write_itable(&self, class: usize) {
        let even = self.interface_word(0);
        let odd = self.interface_word(if Table::has_interface(class, 1) { 1 } else { 2 });
        for (first_slot, interface) in [(0, even), (1, odd)] {
            // Half of the classes have their rows the other way round.
            let row = (first_slot + class) % 2;
            let methods = self.classes.slot_address(class, first_slot);
            self.classes.set_interface(class, row, interface, methods);
        }
    }

    pub fn define_all(&self, dice: &Dice, selector: usize) {
        let style = dice.below(6);
        if style == 5 {
            return self.seal(dice, selector);
        }
        for class in 0..CLASSES {
            let method = match style {
                0 => Method { action: self.getter(dice), ..self.new_method(dice) },
                // One handler with many operands, which a hashed table can specialise on.
                4 if class > 0 => self.variant_of(dice, self.method(selector, 0)),
                1 | 2 if class > 0 && !dice.one_in(style * style * 2) => {
                    let superclass = dice.below(class);
                    self.method(selector, superclass)
                }
                _ => self.new_method(dice),
            };
            self.define(selector, class, method);
        }
    }

    /// Gives every class one new method, which the resolver answers for every receiver.
    pub fn seal(&self, dice: &Dice, selector: usize) {
        let mut method =
            Method { once: false, is_for_every_receiver: true, ..self.new_method(dice) };
        method.tokens |= 1 << dice.below(TOKENS as usize);
        for class in 0..CLASSES {
            self.define(selector, class, method);
        }
    }

    /// Gives every class a new method with one handler, which is usually that of `like`.
    pub fn define_alike(&self, dice: &Dice, selector: usize, like: Action) {
        for class in 0..CLASSES {
            let field = Table::any_field(dice);
            let action = match like.kind() {
                ActionKind::Handler(handler, it) => handler.action(it.first, it.second, field),
                ActionKind::Call(_) => Action::call(self.any_code(dice)),
                ActionKind::Constant(_) => Action::constant(dice.short()),
                _ => Action::field64(field),
            };
            self.define(selector, class, Method { action, ..self.new_method(dice) });
        }
    }

    /// Whether the resolver's answer binds a site of this selector that is unlinked.
    pub fn answer_binds(&self, selector: usize) -> bool {
        self.is_sealed(selector) && self.guard == Guard::OneWord
    }

    pub fn is_sealed(&self, selector: usize) -> bool {
        self.method(selector, 0).is_for_every_receiver
    }

    fn variant_of(&self, dice: &Dice, method: Method) -> Method {
        let ActionKind::Handler(handler, operands) = method.action.kind() else {
            return self.new_method(dice);
        };
        let action = handler.action(operands.first, operands.second, Table::any_field(dice));
        Method { action, ..self.new_method(dice) }
    }

    /// Its key is in the family's description, so it never moves.
    pub fn immediate_class(&self) -> Option<usize> {
        (self.compressed_from == Some(0)).then_some(IMMEDIATE_CLASS)
    }

    pub fn is_immediate(&self, class: usize) -> bool {
        self.immediate_class() == Some(class)
    }

    /// With the key of the object in that argument.
    pub fn describe(&self, argument: usize) -> (Key, Tables) {
        let tables = self.classes.tables();
        if self.immediate_class().is_none() {
            return (Key::arg(argument).load64(0), tables);
        }
        let immediates = self.object(IMMEDIATE_CLASS, 0)..=self.object(IMMEDIATE_CLASS, 1);
        let key =
            Key::arg(argument).immediate_range(immediates, self.key(IMMEDIATE_CLASS)).load32(0);
        (key, tables)
    }

    pub fn with_vtable(options: SiteOptions, selector: usize) -> SiteOptions {
        options.vtable(selector as u32)
    }

    pub fn with_itable(&self, options: SiteOptions, selector: usize) -> SiteOptions {
        options.itable(self.interface_word(Table::interface_of(selector)), selector as u32 & !1)
    }

    pub fn family(&self) -> Option<Family> {
        self.handle.borrow().clone()
    }

    pub fn selectors(&self) -> usize {
        self.methods.borrow().len() / CLASSES
    }

    pub fn selector_word(&self, selector: usize) -> u64 {
        self.vocabulary.borrow().selectors.word(selector)
    }

    pub fn token_word(&self, token: u64) -> u64 {
        self.vocabulary.borrow().tokens.word(token as usize)
    }

    fn interface_word(&self, interface: usize) -> u64 {
        self.vocabulary.borrow().interfaces.word(interface)
    }

    pub fn selector_of(&self, word: u64) -> usize {
        self.vocabulary.borrow().selectors.index_of(word).expect("a selector of this family")
    }

    /// The key of a receiver's own class.
    pub fn key(&self, class: usize) -> u64 {
        self.vocabulary.borrow().keys.word(class)
    }

    /// Both words of the guard.
    pub fn keys(&self, class: usize) -> (u64, u64) {
        let key = self.guard.second_key(class).map(|other| self.key(other));
        let selector = self.guard.second_selector(class).map(|name| self.selector_word(name));
        (self.key(self.guard.first(class)), key.or(selector).unwrap_or(0))
    }

    pub fn class_of(&self, case: &Case) -> usize {
        let first = self.vocabulary.borrow().keys.index_of(case.key);
        let sharing = self.sharing(first.unwrap_or(CLASSES));
        let mut classes = sharing.filter(|&class| class < CLASSES);
        let class = classes.find(|&class| self.keys(class) == (case.key, case.second_key));
        class.unwrap_or_else(|| panic!("no class has the keys of {case:x?}"))
    }

    /// The pairs whose receiver is of the class `first`.
    fn sharing(&self, first: usize) -> std::ops::Range<usize> {
        first * self.guard.seconds()..(first + 1) * self.guard.seconds()
    }

    fn object(&self, class: usize, which: usize) -> u64 {
        std::ptr::from_ref(&self.objects[class][which]) as u64
    }

    pub fn receiver(&self, class: usize, which: usize) -> u64 {
        self.object(self.guard.first(class), which)
    }

    pub fn fields(&self, class: usize, which: usize) -> Fields {
        self.objects[self.guard.first(class)][which].fields.get()
    }

    /// The argument after the receiver, from which any second word comes.
    pub fn argument(&self, dice: &Dice, class: usize) -> u64 {
        match (self.guard.second_key(class), self.guard) {
            (Some(other), _) => self.object(other, dice.below(2)),
            (None, Guard::OneWord) => dice.word(),
            (None, _) => self.keys(class).1,
        }
    }

    pub fn method(&self, selector: usize, class: usize) -> Method {
        self.methods.borrow()[selector * CLASSES + class]
    }

    /// Changes the method, in the vtable too. It invalidates nothing.
    pub fn define(&self, selector: usize, class: usize, method: Method) {
        self.methods.borrow_mut()[selector * CLASSES + class] = method;
        let first = self.guard.first(class);
        self.classes.set_slot(first, selector, self.vtable_slot(selector, first));
    }

    /// What the vtable of the class `first` has. A null slot sends a call on to the hashed table.
    pub fn vtable_slot(&self, selector: usize, first: usize) -> u64 {
        // A vtable knows no second word.
        let action = self.method(selector, self.sharing(first).start).action;
        let mut methods = self.sharing(first).map(|class| self.method(selector, class));
        match action.kind() {
            ActionKind::Call(code)
                if first % 5 != 4 && methods.all(|it| it.action == action && !it.once) =>
            {
                code.addr() as u64
            }
            _ => 0,
        }
    }

    /// Redefines each method for which `change`, given its selector and class, has a successor.
    pub fn update(&self, mut change: impl FnMut(usize, usize, Method) -> Option<Method>) {
        for index in 0..self.selectors() * CLASSES {
            let (selector, class) = (index / CLASSES, index % CLASSES);
            if let Some(method) = change(selector, class, self.method(selector, class)) {
                self.define(selector, class, method);
            }
        }
    }

    pub fn any_code(&self, dice: &Dice) -> CodePtr {
        match self.compiled.any(dice).filter(|_| dice.one_in(2)) {
            Some(code) => code.start(),
            None => (dice.pick(&NATIVES) as *const ()).into(),
        }
    }

    /// Either, if the action has two.
    pub fn any_code_of(&self, dice: &Dice, action: Action) -> Option<CodePtr> {
        let [first, second] = self.codes_of(action);
        assert_eq!(action.code(), first);
        second.filter(|_| dice.one_in(2)).or(first)
    }

    pub fn any_field(dice: &Dice) -> i32 {
        FIELDS_START + 8 * dice.below(FIELDS) as i32
    }

    fn getter(&self, dice: &Dice) -> Action {
        let field = Table::any_field(dice);
        match dice.below(4) {
            half @ (0 | 1) => Action::field32(field + 4 * half as i32),
            _ => Action::field64(field),
        }
    }

    pub fn new_action(&self, dice: &Dice) -> Action {
        match dice.below(9) {
            0 | 1 => Action::call(self.any_code(dice)),
            2 => Action::call_with(self.any_code(dice), dice.short()),
            3 => Action::constant(dice.short()),
            4 => self.getter(dice),
            _ => self.any_handler_action(dice).unwrap_or_else(|| self.getter(dice)),
        }
    }

    pub fn new_method(&self, dice: &Dice) -> Method {
        let tokens = (dice.word() & dice.word()) as u8;
        let tokens = if dice.one_in(2) { tokens } else { 0 };
        Method {
            action: self.new_action(dice),
            once: dice.one_in(16),
            is_for_every_receiver: false,
            tokens,
        }
    }

    /// The block that `action` runs, if it has one.
    pub fn code_of(&self, action: Action) -> Option<Rc<Code>> {
        let runs = self.codes_of(action).into_iter().flatten().last()?;
        self.compiled.find(|code| code.start() == runs)
    }
}
