//! What neither tier does in line: errors, most allocation, and the rarer kinds of call.

use super::{Frame, Position, Vm};
use crate::bytecode::{Access, ClassDeclaration, Op, Reg, Selector};
use crate::dispatch::Dispatch;
use crate::heap::shapes::{self, Class, ShapeId};
use crate::heap::value::{Value, word};
use crate::heap::{fill_string, size_for, size_for_string};
use crate::syntax::{INIT, Name};

/// A class has a slot in line for each field that its methods assign, within these bounds.
const INLINE_SLOTS: (usize, usize) = (2, 64);

impl<D: Dispatch> Vm<D> {
    /// Carries out an instruction whose fast path did not apply, with no cache. It gives the value for
    /// the instruction's `dst`, or the outcome of its test.
    #[inline(never)]
    pub unsafe fn slow_path(&mut self, position: Position<D>, frame: Frame) -> Value {
        self.position = position;
        let (op, note) = (&position.0.code[position.1], position.0.notes[position.1]);
        let top = frame.at(note.live);
        let selector = || note.selector.expect("a site's selector");
        // SAFETY: the module's contract. Registers are read again after each allocation.
        unsafe {
            match *op {
                Op::GetGlobal { name, .. } => self.undefined("variable", name),
                Op::SetGlobal { src, name } | Op::DefineGlobal { src, name } => {
                    if self.globals[name as usize] != Value::UNDEFINED {
                        self.make_variable(name);
                    } else if let Op::SetGlobal { .. } = op {
                        self.undefined("variable", name);
                    }
                    self.globals[name as usize] = frame.get(src);
                    Value::NIL
                }
                Op::Add(it) => self.concatenate([frame.at(it.left), frame.at(it.right)], top),
                Op::Subtract(_)
                | Op::Multiply(_)
                | Op::Divide(_)
                | Op::JumpIfLess(_)
                | Op::JumpIfLessEqual(_) => self.fail("Operands must be numbers."),
                Op::Negate { .. } => self.fail("Operand must be a number."),
                Op::JumpIfEqual(it) => Value::bool(frame.get(it.left).equals(frame.get(it.right))),
                Op::Get { object, .. } => {
                    let (object, name) = (frame.at(object), selector().name);
                    self.field(object.get(0), name)
                        .unwrap_or_else(|| self.bind(object, object, name, top))
                }
                Op::Set { object, src, .. } => {
                    self.set_field(frame.at(object), selector().name, frame.at(src), top);
                    Value::NIL
                }
                Op::Call { frame: start, keyed, .. } => {
                    self.send(selector(), frame.get(keyed), frame.at(start))
                }
                Op::BindSuper { this, class, name, .. } => {
                    self.bind(frame.at(this), frame.at(class), name, top)
                }
                Op::Print { src } => {
                    self.print(&self.show(frame.get(src)));
                    Value::NIL
                }
                Op::NewCell { src, .. } => self.gather(shapes::CELL, frame.at(src), 1, top),
                Op::NewClosure { first, function, .. } => {
                    let cells = self.program.functions[function as usize].captures;
                    self.gather(shapes::FIRST_FUNCTION + function, frame.at(first), cells, top)
                }
                Op::NewClass { first, class, .. } => {
                    self.new_class(&self.program.classes[class as usize], frame.at(first), top)
                }
                _ => unreachable!("an instruction with no slow path"),
            }
        }
    }

    fn undefined(&mut self, what: &str, name: Name) -> ! {
        self.fail(&format!("Undefined {what} '{}'.", self.program.names.text(name)))
    }

    /// A new object whose words are the registers from `first` on.
    unsafe fn gather(&mut self, shape: ShapeId, first: Frame, words: usize, top: Frame) -> Value {
        // SAFETY: the module's contract.
        unsafe {
            let object = self.allocate(shape, words, top);
            (0..words).for_each(|index| object.set(word(index), first.get(index as Reg)));
            object
        }
    }

    unsafe fn concatenate(&mut self, operands: [Frame; 2], top: Frame) -> Value {
        // SAFETY: the module's contract.
        unsafe {
            let texts = || Some([operands[0].get(0).as_str()?, operands[1].get(0).as_str()?]);
            let Some([left, right]) = texts() else {
                self.fail("Operands must be two numbers or two strings.")
            };
            let size = size_for_string(left.len() + right.len());
            self.reserve(size, top);
            fill_string(self.heap.allocate(shapes::STRING, size), texts().expect("two strings"))
        }
    }

    unsafe fn new_class(&mut self, declared: &ClassDeclaration, first: Frame, top: Frame) -> Value {
        // SAFETY: the module's contract.
        unsafe {
            let superclass = || declared.has_superclass.then(|| first.get(0).shape());
            let inherited = superclass().map_or(0, |shape| match self.heap.shapes.class(shape) {
                Some(class) => class.inline_slots,
                None => self.fail("Superclass must be a class."),
            });
            let inline_slots = (inherited + declared.fields).clamp(INLINE_SLOTS.0, INLINE_SLOTS.1);
            self.reserve(size_for(1) + size_for(1 + inline_slots), top);

            let superclass = superclass().and_then(|shape| self.heap.shapes.class(shape));
            let mut methods = superclass.map(|it| it.methods.clone()).unwrap_or_default();
            let closures = (Reg::from(declared.has_superclass)..).map(|index| first.get(index));
            methods.extend(declared.methods.iter().copied().zip(closures));
            let described = Class { name: declared.name, methods, inline_slots };
            let (class_shape, empty_shape) = self.heap.shapes.add_class(described);
            let template = self.heap.allocate(empty_shape, size_for(1 + inline_slots));
            let class = self.heap.allocate(class_shape, size_for(1));
            template.set(word(0), Value::NIL);
            class.set(word(0), template);
            class
        }
    }

    unsafe fn field(&mut self, object: Value, name: Name) -> Option<Value> {
        // SAFETY: the module's contract, and an instance has the slots of its shape.
        unsafe {
            if self.heap.shapes.layout(object.shape()).is_none() {
                self.fail("Only instances have properties.");
            }
            self.heap.shapes.field(object.shape(), name).map(|slot| *object.slot(slot))
        }
    }

    unsafe fn set_field(&mut self, object: Frame, name: Name, value: Frame, top: Frame) {
        // SAFETY: the module's contract, and the instance has the slot once it has grown.
        unsafe {
            let assign = |vm: &mut Self| {
                let found = vm.heap.shapes.assign(object.get(0).shape(), name);
                found.unwrap_or_else(|| vm.fail("Only instances have fields."))
            };
            let (slot, mut shape) = assign(self);
            if let Some(slots) = slot.outgrows().filter(|_| shape != object.get(0).shape()) {
                let larger = self.allocate(shapes::OVERFLOW, slots, top);
                let smaller = object.get(0).get(word(0));
                for index in 0..slots {
                    let is_old = smaller.is_object() && size_for(index) < smaller.size();
                    let value = if is_old { smaller.get(word(index)) } else { Value::NIL };
                    larger.set(word(index), value);
                }
                object.get(0).set(word(0), larger);
                // The shapes may have moved.
                (_, shape) = assign(self);
            }
            *object.get(0).slot(slot) = value.get(0);
            object.get(0).set_shape(shape);
        }
    }

    /// A method of a class, or of an instance's class.
    unsafe fn method(&mut self, owner: Value, name: Name) -> Value {
        // SAFETY: the module's contract.
        let found = self.heap.shapes.method(unsafe { owner.shape() }, name);
        found.unwrap_or_else(|| self.undefined("property", name))
    }

    unsafe fn bind(&mut self, receiver: Frame, owner: Frame, name: Name, top: Frame) -> Value {
        // SAFETY: the module's contract.
        unsafe {
            let bound = self.allocate(shapes::BOUND_METHOD, 2, top);
            bound.set(word(0), receiver.get(0));
            bound.set(word(1), self.method(owner.get(0), name));
            bound
        }
    }

    /// Any kind of call.
    unsafe fn send(&mut self, selector: Selector, keyed: Value, frame: Frame) -> Value {
        let Selector { access, name, arguments } = selector;
        // SAFETY: the module's contract.
        unsafe {
            let callee = match access {
                Access::Call => Some(keyed),
                Access::Invoke => self.field(keyed, name),
                _ => None,
            };
            let closure = match callee {
                None => self.method(keyed, name),
                Some(callee) if callee.shape() == shapes::BOUND_METHOD => {
                    frame.set(0, callee.get(word(0)));
                    callee.get(word(1))
                }
                Some(callee) if callee.shape() == shapes::CLOCK => {
                    self.check_arity(0, arguments);
                    return Value::number(self.started.elapsed().as_secs_f64());
                }
                Some(callee) if self.program.function(callee.shape()).is_some() => {
                    frame.set(0, callee);
                    callee
                }
                Some(callee) if self.heap.shapes.class(callee.shape()).is_some() => {
                    let declared = self.heap.shapes.method(callee.shape(), INIT);
                    let initializer = declared.unwrap_or(self.program.functions[0].prototype);
                    self.check_arity(self.function_of(initializer).arity, arguments);
                    frame.set(0, callee);
                    let initializer = self.instantiate(initializer, frame);
                    return self.call(initializer, frame);
                }
                Some(_) => self.fail("Can only call functions and classes."),
            };
            self.check_arity(self.function_of(closure).arity, arguments);
            self.call(closure, frame)
        }
    }

    fn check_arity(&mut self, arity: u8, arguments: u8) {
        if arity != arguments {
            self.fail(&format!("Expected {arity} arguments but got {arguments}."));
        }
    }

    unsafe fn show(&self, value: Value) -> String {
        let text = |name| self.program.names.text(name);
        let class = |id| text(self.heap.shapes.class(id).expect("a class").name);
        // SAFETY: the module's contract.
        unsafe {
            match (value, value.shape()) {
                (Value::NIL, _) => "nil".into(),
                (Value::TRUE | Value::FALSE, _) => value.is_truthy().to_string(),
                (_, shapes::IMMEDIATE) => value.as_number().expect("a number").to_string(),
                (_, shapes::STRING) => value.as_str().expect("a string").into(),
                (_, shapes::CLOCK) => "<native fn>".into(),
                (_, shapes::BOUND_METHOD) => self.show(value.get(word(1))),
                (_, id) => match (self.program.function(id), self.heap.shapes.layout(id)) {
                    (Some(function), _) => format!("<fn {}>", text(function.name)),
                    (_, Some(layout)) => format!("{} instance", class(layout.class)),
                    _ => class(id).into(),
                },
            }
        }
    }
}
