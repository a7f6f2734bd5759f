//! A program that has been specialised for its operands. It is what the handler compiler's first
//! pass gives to the second, and its values are *terms*.

use super::{Address, Question};
use crate::arch::interval::Interval;
use crate::stubs::operator::Operator;
use crate::stubs::program::{Extension, Size};

/// An index into [`Folded::terms`].
pub type TermId = usize;

/// How the operands that are baked into the code are treated.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Baked {
    /// As any other constants. This gives the best code.
    #[default]
    Folded,
    /// As [`FoldedTerm::Opaque`]. If a program compiles in this way, it does so for all operands.
    /// The aim is then to fit, so the compiler leaves out each saving that might take more places.
    Opaque,
}

/// One value of the specialised program. It is computed from earlier terms only.
#[derive(Clone, Copy)]
pub enum FoldedTerm {
    /// A constant, which may be folded into others, or become an immediate.
    Constant(Interval),
    /// A constant that always takes a register, so that its value cannot change the shape of the
    /// code.
    Opaque(Interval),
    /// What this register holds as the handler starts.
    InRegister(u8),
    /// What this spill word holds as the handler starts.
    Spilled(u8),
    Arithmetic(Operator, TermId, TermId),
    Load(Size, Extension, Address<TermId>),
}

impl FoldedTerm {
    /// The terms that this one is computed from.
    pub fn inputs(self) -> impl Iterator<Item = TermId> {
        let inputs = match self {
            FoldedTerm::Arithmetic(_, left, right) => [Some(left), Some(right)],
            FoldedTerm::Load(.., address) => [Some(address.base), address.index],
            _ => [None; 2],
        };
        inputs.into_iter().flatten()
    }

    /// The word to put in the code, if the term is a constant.
    pub fn constant(self) -> Option<u64> {
        match self {
            FoldedTerm::Constant(values) | FoldedTerm::Opaque(values) => Some(values.costliest()),
            _ => None,
        }
    }
}

/// One store of the specialised program.
#[derive(Clone, Copy)]
pub struct FoldedStore {
    pub size: Size,
    pub address: Address<TermId>,
    pub value: TermId,
}

impl FoldedStore {
    /// The terms that the store reads.
    pub fn inputs(self) -> impl Iterator<Item = TermId> {
        [Some(self.address.base), self.address.index, Some(self.value)].into_iter().flatten()
    }
}

/// One comparison of an exit.
#[derive(Clone, Copy)]
pub struct FoldedComparison {
    pub question: Question,
    pub left: TermId,
    pub right: TermId,
}

impl FoldedComparison {
    pub fn inputs(self) -> [TermId; 2] {
        [self.left, self.right]
    }

    /// The same comparison, with its two terms in the other order.
    pub fn swapped(self) -> FoldedComparison {
        FoldedComparison { question: self.question.swapped(), left: self.right, right: self.left }
    }
}

/// A [`Finish`](crate::stubs::program::Finish) of the specialised program.
#[derive(Default)]
pub struct FoldedFinish {
    pub stores: Vec<FoldedStore>,
    /// The registers to set, each with its term. If one is a scratch register, it comes last.
    pub outputs: Vec<(u8, TermId)>,
    /// The address to jump to, or `None` to return.
    pub target: Option<TermId>,
}

impl FoldedFinish {
    /// The terms that the finish reads, each as often as it does.
    pub fn inputs(&self) -> impl Iterator<Item = TermId> {
        let of_stores = self.stores.iter().flat_map(|store| store.inputs());
        of_stores.chain(self.outputs.iter().map(|&(_, id)| id)).chain(self.target)
    }
}

/// One exit of the specialised program.
pub struct FoldedExit {
    pub comparisons: Vec<FoldedComparison>,
    /// It is `None` in an inline slot, where the exit goes to the fallback.
    pub finish: Option<FoldedFinish>,
}

impl FoldedExit {
    /// The terms that the exit reads once its first `count` comparisons have been made.
    pub fn inputs_after(&self, count: usize) -> impl Iterator<Item = TermId> {
        let compared = self.comparisons[count..].iter().flat_map(|comparison| comparison.inputs());
        compared.chain(self.finish.iter().flat_map(FoldedFinish::inputs))
    }
}

/// A specialised program. Some of its terms may be unused.
#[derive(Default)]
pub struct Folded {
    pub baked: Baked,
    pub terms: Vec<FoldedTerm>,
    /// The terms that load from the VM's memory, in order.
    pub loads: Vec<TermId>,
    pub exits: Vec<FoldedExit>,
    /// What the program does if it takes no exit.
    pub finish: FoldedFinish,
}
