//! What the VM's methods compute, and how their code is laid out.

use picache::{Code, Engine};
use picache_testkit::asm::Assembler;
use picache_testkit::block::Block;

use super::heap::{FIELDS, Object};
use super::world::World;
use crate::suite::isa;

/// The alignment that a compiler gives to functions.
pub const FUNCTION_ALIGNMENT: usize = 16;

#[derive(Clone, Copy)]
pub enum Body {
    /// Returns a field.
    Getter { field: usize },
    /// Returns the first field XOR `salt`.
    Tiny { salt: u32 },
    /// Makes a frame, checks the stack and a sign, computes with three fields, and stores its
    /// result. With its cold paths that takes from about 50 to 110 bytes on x86-64.
    Realistic { fields: [usize; 3], salt: u32, additions: u32, cold_bytes: usize },
    /// Returns the sum of its two operands' low halves, XOR `salt`.
    Operator { salt: u32 },
    /// Returns what the boxed closure in its first operand has captured, XOR `salt`.
    Closure { salt: u32 },
}

impl Body {
    /// A realistic method whose parts are drawn from the bits of `random`.
    pub fn realistic(random: usize) -> Body {
        Body::Realistic {
            fields: [0, 5, 10].map(|step| (random % FIELDS + step) % FIELDS),
            salt: (random >> 32) as u32,
            additions: (random >> 8) as u32 % 8,
            cold_bytes: 4 + 4 * ((random >> 16) % 7),
        }
    }

    /// What the machine code returns. `receiver` is the object that the first operand stands for.
    pub fn result(self, world: &World, receiver: &Object, operands: [u64; 2]) -> u64 {
        match self {
            Body::Getter { field } => receiver.field(field),
            Body::Tiny { salt } => (receiver.field(0) as u32 ^ salt).into(),
            Body::Realistic { fields, salt, additions, .. } => {
                let [first, second, third] = fields.map(|field| receiver.field(field) as u32);
                let product = first.wrapping_mul(salt).wrapping_sub(second);
                let mixed = product.wrapping_add(product >> 11) ^ third;
                mixed.wrapping_add(salt.wrapping_mul(additions)).into()
            }
            Body::Operator { salt } => (operands[0].wrapping_add(operands[1]) as u32 ^ salt).into(),
            Body::Closure { salt } => (world.closures.unboxed(operands[0]).captured ^ salt).into(),
        }
    }
}

/// Where the callees are. All sides call the same ones.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Layout {
    /// Packed in one block, in no particular order. No guard can go in front of them.
    #[default]
    Shuffled,
    /// Packed in one block, in the order of the sites that call them.
    InOrder,
    /// A block for each, in no particular order. The engine can put a guard in front of each.
    Blocks,
}

/// Compiled methods.
pub struct Callees {
    /// One address for each body.
    pub addresses: Vec<u64>,
    pub blocks: Vec<Block>,
}

impl Callees {
    pub fn compile(engine: &Engine, bodies: &[Body], layout: Layout) -> Callees {
        let bodies_in_block = if layout == Layout::Blocks { 1 } else { bodies.len().max(1) };
        let mut callees = Callees { addresses: Vec::new(), blocks: Vec::new() };
        for bodies in bodies.chunks(bodies_in_block) {
            let mut asm = Assembler::at(0);
            let mut offsets = Vec::new();
            for &body in bodies {
                offsets.push(asm.next_function(FUNCTION_ALIGNMENT));
                asm.bytes(Code::landing_pad());
                isa::body(&mut asm, body);
            }
            let bytes = asm.finish();
            let block = Block::in_engine(engine, bytes.len()).holding(&bytes);
            callees.addresses.extend(offsets.iter().map(|offset| block.start() + offset));
            callees.blocks.push(block);
        }
        callees
    }
}
