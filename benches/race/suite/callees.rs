//! What the VM's methods do, and how their code is laid out.

use picache::{Code, Engine};
use picache_testkit::asm::Assembler;
use picache_testkit::block::Block;

use super::code_memory::{PACKING, VmMemory};
use super::isa;
use super::workload::SELECTORS;

/// Room for any callee on either ISA.
const CALLEE_BYTES: usize = 32;

/// Differs for each selector and class, so that a wrong callee spoils the sum of the results.
pub const fn salt(selector: usize, class: usize) -> u32 {
    ((selector * SELECTORS + class + 1) as u32).wrapping_mul(40503)
}

/// What a callee returns: one of the receiver's fields, XOR a constant if there is one.
#[derive(Clone, Copy)]
pub struct Body {
    pub field: usize,
    pub salt: Option<u32>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Methods {
    /// A small method for each selector and class.
    #[default]
    Distinct,
    /// A small method for each selector, which all classes inherit.
    Inherited,
    /// Getters of the field that the selector names, the same in every class.
    NamedFields,
    /// Getters of a field whose offset differs by class. Our resolver answers with the field.
    Getters,
}

impl Methods {
    /// The class whose method `class` runs.
    pub fn owner(self, class: usize) -> usize {
        if self == Methods::Inherited { 0 } else { class }
    }

    pub fn body(self, selector: usize, class: usize) -> Body {
        match self {
            Methods::Distinct | Methods::Inherited => {
                Body { field: 0, salt: Some(salt(selector, self.owner(class))) }
            }
            Methods::NamedFields => Body { field: selector, salt: None },
            Methods::Getters => {
                // Odd, so that classes differ, and varied, so that few selectors can share a stub.
                let stride = 2 * (selector / SELECTORS) + 1;
                Body { field: (selector + stride * class) % SELECTORS, salt: None }
            }
        }
    }
}

/// Where our callees are.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Layout {
    /// A block of the engine's for each. Peers call the same ones.
    #[default]
    Blocks,
    /// All in one block, so that no guard can go in front of them. Peers call the same ones.
    OneBlock,
    /// The engine's tightest block for each. Peers have copies, packed in the VM's memory.
    PackedBlocks,
    /// Packed in the VM's memory, which holds our calls too. Peers call the same ones.
    Vm,
}

/// The blocks that hold some callees, and the address of each callee.
pub type Compiled = (Vec<Block>, Vec<u64>);

fn emit(asm: &mut Assembler, body: Body) {
    asm.bytes(Code::landing_pad());
    isa::body(asm, body);
}

fn side_by_side(block: Block, bodies: &[Body], alignment: usize) -> Compiled {
    let mut asm = block.assembler();
    let place = |&body: &Body| {
        let address = asm.next_function(alignment);
        emit(&mut asm, body);
        address
    };
    let addresses = bodies.iter().map(place).collect();
    (vec![block.holding(&asm.finish())], addresses)
}

fn apart(bodies: &[Body], allocate: impl Fn(usize) -> Block) -> Compiled {
    let place = |&body: &Body| {
        let mut asm = Assembler::at(0);
        emit(&mut asm, body);
        let bytes = asm.finish();
        let block = allocate(bytes.len()).holding(&bytes);
        let address = block.start();
        (block, address)
    };
    bodies.iter().map(place).unzip()
}

pub fn in_vm(engine: &Engine, memory: &VmMemory, bodies: &[Body]) -> Compiled {
    side_by_side(memory.code.allocate(engine, bodies.len() * CALLEE_BYTES), bodies, PACKING)
}

pub fn in_one_block(engine: &Engine, bodies: &[Body]) -> Compiled {
    side_by_side(Block::in_engine(engine, bodies.len() * CALLEE_BYTES), bodies, CALLEE_BYTES)
}

pub fn in_blocks(engine: &Engine, bodies: &[Body]) -> Compiled {
    apart(bodies, |_| Block::in_engine(engine, CALLEE_BYTES))
}

pub fn in_packed_blocks(engine: &Engine, bodies: &[Body]) -> Compiled {
    apart(bodies, |len| Block::Ours(engine.allocate_packed(len).expect("code memory")))
}
