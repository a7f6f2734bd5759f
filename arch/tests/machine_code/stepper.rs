//! Steps through aarch64 code on any host, and notes which loads each value depends on.
//!
//! It has Arm's meaning of a dependency: a result depends on every register that its instruction
//! reads, whatever their values. It knows only the instructions that the backend emits.

use std::collections::BTreeMap;

use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Instruction, Opcode, Operand, ShiftStyle, SizeCode};

use super::space::Space;

/// The option of a `DMB` that orders stores: `ISHST`.
const STORES_ONLY: u8 = 0b1010;
/// The option of a `DMB` that orders all that follows it after earlier loads: `ISHLD`.
const AFTER_LOADS: u8 = 0b1001;
/// The number of the register that reads as zero, in all that the backend emits.
const ZERO: u16 = 31;

/// A set of watched loads, with a bit for each.
pub type Loads = u64;

/// A value, with the watched loads that it depends on.
#[derive(Clone, Copy, Default)]
struct Tracked {
    bits: u64,
    depends_on: Loads,
}

impl Tracked {
    /// The result of an operation on two values, which depends on all that either does.
    fn with(self, other: Tracked, operation: impl Fn(u64, u64) -> u64) -> Tracked {
        let depends_on = self.depends_on | other.depends_on;
        Tracked { bits: operation(self.bits, other.bits), depends_on }
    }

    fn map(self, operation: impl Fn(u64) -> u64) -> Tracked {
        Tracked { bits: operation(self.bits), ..self }
    }
}

/// One load that a call made.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub address: u64,
    /// The load's own bit, or zero if it is not watched.
    pub bit: Loads,
    /// The loads that its address depends on, directly or through the addresses of other loads, and
    /// those that came before a barrier for loads.
    pub after: Loads,
    /// The loads that the branches before it depend on.
    pub tested: Loads,
}

/// One store that a call made.
#[derive(Clone, Copy, Debug)]
pub struct Store {
    pub address: u64,
    /// The loads that its address, or any branch before it, depends on.
    pub after: Loads,
    /// How many barriers for stores came before it.
    pub barriers: usize,
}

/// What one call did.
#[derive(Debug, Default)]
pub struct Trace {
    pub loads: Vec<Load>,
    /// The stores, which are only noted, and change no memory.
    pub stores: Vec<Store>,
    /// How many barriers for loads there were.
    pub load_barriers: usize,
    /// How many instructions made a zero of the form `x ^ x`.
    pub zeros: usize,
    pub registers: [u64; 32],
    /// The address at which the call left the code, or `None` if it returned.
    pub target: Option<u64>,
}

/// The code that can be stepped through.
#[derive(Default)]
pub struct DecodedCode {
    /// The instructions, by address.
    instructions: BTreeMap<u64, Instruction>,
    /// The words outside the [`Space`] that the code may load, by address.
    words: BTreeMap<u64, u64>,
}

impl DecodedCode {
    pub fn add(&mut self, at: u64, bytes: &[u8]) {
        for (address, word) in (at..).step_by(4).zip(bytes.chunks(4)) {
            let instruction = InstDecoder::default().decode(&mut U8Reader::new(word)).unwrap();
            self.instructions.insert(address, instruction);
        }
    }

    /// Lets the code load `word` from `address`, which is outside the space.
    pub fn add_word(&mut self, address: u64, word: u64) {
        self.words.insert(address, word);
    }

    /// Runs from `entry` until the code returns or is left. Loads from the addresses in `watched`
    /// are the ones whose dependencies are followed.
    pub fn run(&self, space: &Space, entry: u64, registers: [u64; 32], watched: &[u64]) -> Trace {
        let mut stepper = Stepper {
            space,
            words: &self.words,
            watched,
            registers: registers.map(|bits| Tracked { bits, depends_on: 0 }),
            compared: (Tracked::default(), Tracked::default()),
            branches: 0,
            barriers: 0,
            fenced: 0,
            trace: Trace::default(),
        };
        let mut next = Some(entry);
        while let Some(pc) = next
            && let Some(instruction) = self.instructions.get(&pc)
        {
            next = stepper.step(instruction, pc);
        }
        Trace {
            registers: stepper.registers.map(|value| value.bits),
            target: next,
            ..stepper.trace
        }
    }
}

/// The state of one call.
struct Stepper<'a> {
    space: &'a Space,
    words: &'a BTreeMap<u64, u64>,
    watched: &'a [u64],
    registers: [Tracked; 32],
    /// The flags, as the two values whose compare would set them.
    compared: (Tracked, Tracked),
    /// The loads that the branches so far depend on.
    branches: Loads,
    /// How many barriers for stores there have been.
    barriers: usize,
    /// The loads that came before the latest barrier for loads.
    fenced: Loads,
    trace: Trace,
}

impl Stepper<'_> {
    /// Carries out one instruction. Returns the address of the next, or `None` after a return.
    fn step(&mut self, instruction: &Instruction, pc: u64) -> Option<u64> {
        let [first, second, third, _] = instruction.operands;
        let (condition, distance) = match instruction.opcode {
            Opcode::RET => return None,
            // No callee is stepped through, so a call is as good as a jump.
            Opcode::BR | Opcode::BLR => {
                self.branches |= self.read(first).depends_on;
                return Some(self.read(first).bits);
            }
            Opcode::B | Opcode::BL => (Tracked { bits: 1, depends_on: 0 }, first),
            Opcode::Bcc(code) => (self.condition(code), first),
            Opcode::CBZ => (self.read(first).map(|bits| (bits == 0).into()), second),
            Opcode::CBNZ => (self.read(first), second),
            Opcode::TBZ => {
                (self.read(first).with(self.read(second), |bits, n| !bits >> n & 1), third)
            }
            Opcode::TBNZ => {
                (self.read(first).with(self.read(second), |bits, n| bits >> n & 1), third)
            }
            _ => {
                self.execute(instruction);
                return Some(pc + 4);
            }
        };
        self.branches |= condition.depends_on;
        Some(pc.wrapping_add(if condition.bits != 0 { self.read(distance).bits } else { 4 }))
    }

    /// Whether the flags satisfy a condition code, as 1 or 0.
    fn condition(&self, code: u8) -> Tracked {
        let (left, right) = self.compared;
        left.with(right, |left, right| {
            let holds = match code & !1 {
                0 => left == right,
                2 => left >= right,
                8 => left > right,
                _ => panic!("the condition {code}"),
            };
            (holds != (code & 1 == 1)).into()
        })
    }

    /// Carries out an instruction that is not a branch.
    fn execute(&mut self, instruction: &Instruction) {
        let [to, second, third, fourth] = instruction.operands;
        match instruction.opcode {
            Opcode::HINT => {}
            Opcode::DMB(STORES_ONLY) => self.barriers += 1,
            Opcode::DMB(AFTER_LOADS) => {
                self.fenced = self.trace.loads.iter().fold(0, |all, load| all | load.bit);
                self.trace.load_barriers += 1;
            }
            Opcode::LDR | Opcode::LDUR => self.load(to, second, |word| word),
            Opcode::LDRB | Opcode::LDURB => self.load(to, second, |word| word as u8 as u64),
            Opcode::LDRH | Opcode::LDURH => self.load(to, second, |word| word as u16 as u64),
            Opcode::LDRSB | Opcode::LDURSB => self.load(to, second, |word| word as i8 as u64),
            Opcode::LDRSH | Opcode::LDURSH => self.load(to, second, |word| word as i16 as u64),
            Opcode::LDRSW | Opcode::LDURSW => self.load(to, second, |word| word as i32 as u64),
            Opcode::STR
            | Opcode::STUR
            | Opcode::STRB
            | Opcode::STURB
            | Opcode::STRH
            | Opcode::STURH => {
                let Tracked { bits: address, depends_on } = self.read(second);
                let after = depends_on | self.branches;
                self.trace.stores.push(Store { address, after, barriers: self.barriers });
            }
            Opcode::MOVZ => self.write(to, self.read(second)),
            Opcode::MOVN => self.write(to, self.read(second).map(|bits| !bits)),
            Opcode::MOVK => {
                let Operand::ImmShift(_, shift) = second else { panic!("{instruction}") };
                let kept = self.read(to).map(|bits| bits & !(0xffff << shift));
                self.write(to, kept.with(self.read(second), |kept, half| kept | half));
            }
            _ => {
                let result = self.compute(
                    instruction,
                    [second, third, fourth].map(|operand| self.read(operand)),
                );
                self.write(to, result);
            }
        }
    }

    /// The result of an instruction that works on registers and immediates alone.
    fn compute(&mut self, instruction: &Instruction, inputs: [Tracked; 3]) -> Tracked {
        let [left, right, last] = inputs;
        let [_, second, third, _] = instruction.operands;
        match instruction.opcode {
            Opcode::ADD => left.with(right, u64::wrapping_add),
            Opcode::SUB => left.with(right, u64::wrapping_sub),
            Opcode::AND => left.with(right, |a, b| a & b),
            Opcode::ORR => left.with(right, |a, b| a | b),
            Opcode::EOR => {
                self.trace.zeros += usize::from(register(second) == register(third));
                left.with(right, |a, b| a ^ b)
            }
            Opcode::SUBS => {
                self.compared = (left, right);
                left.with(right, u64::wrapping_sub)
            }
            Opcode::ADDS => {
                self.compared = (left, right.map(u64::wrapping_neg));
                left.with(right, u64::wrapping_add)
            }
            Opcode::ANDS => {
                let result = left.with(right, |a, b| a & b);
                self.compared = (result, Tracked::default());
                result
            }
            Opcode::MADD => left.with(right, u64::wrapping_mul).with(last, u64::wrapping_add),
            Opcode::UBFM if last.bits >= right.bits => {
                left.map(|bits| (bits & u64::MAX >> (63 - last.bits)) >> right.bits)
            }
            Opcode::UBFM if last.bits + 1 == right.bits => {
                left.map(|bits| bits << (63 - last.bits))
            }
            Opcode::SBFM if last.bits == 63 => left.map(|bits| (bits as i64 >> right.bits) as u64),
            Opcode::EXTR if second == third => left.map(|bits| bits.rotate_right(last.bits as u32)),
            _ => panic!("an instruction that no stub should have: {instruction}"),
        }
    }

    /// Loads what `extend` makes of a word. The result depends on this load, and on all that its
    /// address does.
    fn load(&mut self, to: Operand, from: Operand, extend: fn(u64) -> u64) {
        let Tracked { bits: address, depends_on: after } = self.read(from);
        let watched_so_far = self.trace.loads.iter().filter(|load| load.bit != 0).count();
        let bit = if self.watched.contains(&address) { 1 << watched_so_far } else { 0 };
        self.trace.loads.push(Load {
            address,
            bit,
            after: after | self.fenced,
            tested: self.branches,
        });
        let word = self.space.read(address).unwrap_or_else(|| self.words[&address]);
        self.write(to, Tracked { bits: extend(word), depends_on: after | bit });
    }

    /// The value of an operand, or the address if it is in memory.
    fn read(&self, operand: Operand) -> Tracked {
        let constant = |bits| Tracked { bits, depends_on: 0 };
        let wide = |number: u16| match number {
            ZERO => constant(0),
            _ => self.registers[usize::from(number)],
        };
        match operand {
            Operand::Nothing => constant(0),
            Operand::Register(size, number) | Operand::RegisterOrSP(size, number) => {
                truncated(size, wide(number))
            }
            Operand::RegShift(ShiftStyle::LSL, shift, size, number) => {
                truncated(size, wide(number).map(|bits| bits << shift))
            }
            Operand::Immediate(value) => constant(value.into()),
            Operand::Imm16(value) => constant(value.into()),
            Operand::Imm64(value) => constant(value),
            Operand::ImmShift(value, shift) => constant(u64::from(value) << shift),
            Operand::PCOffset(distance) => constant(distance as u64),
            Operand::RegPreIndex(base, offset, false) => {
                wide(base).map(|bits| bits.wrapping_add_signed(offset.into()))
            }
            Operand::RegRegOffset(base, index, SizeCode::X, _, shift) => {
                wide(base).with(wide(index), |base, index| base.wrapping_add(index << shift))
            }
            _ => panic!("an operand that no stub should have: {operand:?}"),
        }
    }

    fn write(&mut self, operand: Operand, value: Tracked) {
        let (Operand::Register(size, number) | Operand::RegisterOrSP(size, number)) = operand
        else {
            panic!("{operand:?} is not a register")
        };
        if number != ZERO {
            self.registers[usize::from(number)] = truncated(size, value);
        }
    }
}

fn truncated(size: SizeCode, value: Tracked) -> Tracked {
    if size == SizeCode::W { value.map(|bits| bits & u64::from(u32::MAX)) } else { value }
}

/// The number of the register that `operand` is, if it is one.
fn register(operand: Operand) -> Option<u16> {
    match operand {
        Operand::Register(_, number) | Operand::RegShift(.., number) => Some(number),
        _ => None,
    }
}
