//! The oracle: a family's classes, their objects, and a plain table of their methods.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use picache::{
    Action, ActionKind, Answer, Case, Code, CodePtr, Family, Handler, Key, SiteOptions, Tables,
};

use crate::guard::Guard;
use crate::handlers::Recipe;
use crate::support::port::Method as Function;
use crate::vm::{Dice, Pool};

/// More than any site's limit.
pub const CLASSES: usize = 24;
pub const TOKENS: u64 = 6;
const FIELDS: usize = 4;
pub const FIELDS_START: i32 = 8;
/// A class is an itable of two rows and an end, then a vtable with a slot for each selector.
const ITABLE_WORDS: usize = 6;
/// In a compressed family, its objects are told by their address and have no class word.
const IMMEDIATE_CLASS: usize = 1;

extern "C-unwind" fn native<const N: u64>(receiver: u64, argument: u64) -> u64 {
    (receiver ^ argument.rotate_left(17)).wrapping_mul(2 * N + 3)
}

const NATIVES: [Function; 6] =
    [native::<0>, native::<1>, native::<2>, native::<3>, native::<4>, native::<5>];

#[derive(Clone, Copy, Debug)]
pub struct Method {
    pub action: Action,
    pub once: bool,
    /// A bit for each token that it depends on.
    tokens: u8,
}

impl Method {
    pub fn depends_on(self, token: u64) -> bool {
        self.tokens >> token & 1 == 1
    }

    pub fn answer(self) -> Answer {
        let answer = if self.once { self.action.once() } else { self.action.into() };
        (0..TOKENS).filter(|&token| self.depends_on(token)).fold(answer, Answer::depends_on)
    }
}

#[repr(C)]
struct Object {
    class: u64,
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
    pub handlers: RefCell<Vec<(Handler, Recipe)>>,
    /// Keys are small numbers from zero, rather than addresses.
    is_compressed: bool,
    /// Sorted. Those past the last that has methods come only in a register.
    selectors: Vec<u64>,
    /// By selector, then by class.
    methods: RefCell<Vec<Method>>,
    classes: Vec<Cell<u64>>,
    /// Two of each class, so that a resolver can move its receiver.
    objects: Vec<[Object; 2]>,
}

impl Table {
    /// Its methods are blank until the family has handlers for [`define_all`](Self::define_all).
    pub fn new(dice: &Dice, selectors: usize, guard: Guard) -> Table {
        // Few choices, so that families share selectors.
        let (first, stride) = dice.pick(&[(0, 1), (0x7f00_0000_0000, 8), (1 << 63, 1 << 32)]);
        let blank = Method { action: Action::constant(0), once: false, tokens: 0 };
        let mut table = Table {
            handle: RefCell::default(),
            compiled: Pool::default(),
            guard,
            handlers: RefCell::default(),
            is_compressed: dice.one_in(2),
            selectors: (0..selectors.max(guard.seconds()) as u64)
                .map(|index| first + index * stride)
                .collect(),
            methods: RefCell::new(vec![blank; selectors * CLASSES]),
            classes: vec![Cell::new(0); (ITABLE_WORDS + selectors) * CLASSES],
            objects: Vec::new(),
        };
        let object = |class| Object {
            class: if table.is_immediate(class) { u64::MAX } else { table.key(class) },
            fields: Cell::new([(); FIELDS].map(|()| dice.word())),
        };
        table.objects = (0..CLASSES).map(|class| [object(class), object(class)]).collect();
        (0..CLASSES).for_each(|class| table.write_itable(class));
        table
    }

    fn class(&self, class: usize) -> &[Cell<u64>] {
        let words = self.classes.len() / CLASSES;
        &self.classes[class * words..][..words]
    }

    /// Interface 1 has the even selectors. Interface 2, which some classes lack, has the odd ones.
    fn write_itable(&self, class: usize) {
        let words = self.class(class);
        let vtable = words[ITABLE_WORDS..].as_ptr() as u64;
        let mut rows = [[1, vtable], [if class % 7 == 6 { 3 } else { 2 }, vtable + 8]];
        rows.rotate_left(class % 2);
        words.iter().zip(rows.as_flattened()).for_each(|(word, &value)| word.set(value));
    }

    pub fn define_all(&self, dice: &Dice, selector: usize) {
        let style = dice.below(5);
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

    fn variant_of(&self, dice: &Dice, method: Method) -> Method {
        let ActionKind::Handler(handler, operands) = method.action.kind() else {
            return self.new_method(dice);
        };
        let action = handler.action(operands.first, operands.second, Table::any_field(dice));
        Method { action, ..self.new_method(dice) }
    }

    fn is_immediate(&self, class: usize) -> bool {
        self.is_compressed && class == IMMEDIATE_CLASS
    }

    /// With the key of the object in that argument.
    pub fn describe(&self, argument: usize) -> (Key, Tables) {
        let tables = Tables::new().itable_inline(0).vtable_inline(8 * ITABLE_WORDS as i32);
        if !self.is_compressed {
            return (Key::arg(argument).load64(0), tables);
        }
        let immediates = self.object(IMMEDIATE_CLASS, 0)..=self.object(IMMEDIATE_CLASS, 1);
        let key =
            Key::arg(argument).immediate_range(immediates, self.key(IMMEDIATE_CLASS)).load32(0);
        (key, tables.compressed_classes(self.classes.as_ptr() as u64, 3))
    }

    pub fn with_vtable(options: SiteOptions, selector: usize) -> SiteOptions {
        options.vtable(selector as u32)
    }

    pub fn with_itable(options: SiteOptions, selector: usize) -> SiteOptions {
        options.itable(1 + selector as u64 % 2, selector as u32 & !1)
    }

    pub fn family(&self) -> Option<Family> {
        self.handle.borrow().clone()
    }

    pub fn selectors(&self) -> usize {
        self.methods.borrow().len() / CLASSES
    }

    pub fn selector_word(&self, selector: usize) -> u64 {
        self.selectors[selector]
    }

    pub fn selector_of(&self, word: u64) -> usize {
        self.selectors.binary_search(&word).expect("a selector of this family")
    }

    /// The key of a receiver's own class.
    pub fn key(&self, class: usize) -> u64 {
        let address = self.class(class).as_ptr() as u64;
        if self.is_compressed { (address - self.classes.as_ptr() as u64) >> 3 } else { address }
    }

    /// Both words of the guard.
    pub fn keys(&self, class: usize) -> (u64, u64) {
        let key = self.guard.second_key(class).map(|other| self.key(other));
        let selector = self.guard.second_selector(class).map(|name| self.selector_word(name));
        (self.key(self.guard.first(class)), key.or(selector).unwrap_or(0))
    }

    pub fn class_of(&self, case: &Case) -> usize {
        let first = case.key.wrapping_sub(self.key(0)) / (self.key(1) - self.key(0));
        let sharing = self.sharing(first.min(CLASSES as u64) as usize);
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
        // A null slot sends a call on to the hashed table. A vtable knows no second word.
        let first = self.guard.first(class);
        let mut methods = self.sharing(first).map(|class| self.method(selector, class));
        let slot = match method.action.kind() {
            ActionKind::Call(code)
                if first % 5 != 4 && methods.all(|it| it.action == method.action && !it.once) =>
            {
                code.addr() as u64
            }
            _ => 0,
        };
        self.class(first)[ITABLE_WORDS + selector].set(slot);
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
        Method { action: self.new_action(dice), once: dice.one_in(16), tokens }
    }

    /// The block that `action` runs, if it has one.
    pub fn code_of(&self, action: Action) -> Option<Rc<Code>> {
        let runs = self.codes_of(action).into_iter().flatten().last()?;
        self.compiled.find(|code| code.start() == runs)
    }
}
