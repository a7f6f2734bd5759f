use crate::address::CodePtr;
use iced_x86::{Decoder, DecoderOptions, Mnemonic};

use super::encode::{Assembler, Condition, Target};
use super::lower::Lowering;
use super::{abi, disassemble, site};
use crate::arch::Branch;
use crate::stubs::action::Action;
use crate::stubs::plan::{CachedCase, Layout, Origin, Otherwise, Plan, Routine};

const ORIGIN: u64 = 1 << 40;

#[test]
fn a_patch_is_exact_or_refused() {
    let (lowest, highest) = (ORIGIN - (1 << 31), ORIGIN + (1 << 31) - 1);
    for branch in [Branch::Call, Branch::Jump] {
        for target in [lowest, ORIGIN - site::REACH, ORIGIN, ORIGIN + site::REACH, highest] {
            let patch = site::patch_for(branch, ORIGIN, target).unwrap();
            assert_eq!(site::target(patch, ORIGIN), target);
            let bytes = [&site::sequence(&[], branch, 0)[..1], &patch.to_le_bytes()].concat();
            assert!(disassemble(&bytes, ORIGIN - 5).ends_with(&format!(" {target:#x}\n")));
        }
        for target in [lowest - 1, highest + 1, ORIGIN + (1 << 32), 0, u64::MAX] {
            assert_eq!(site::patch_for(branch, ORIGIN, target), None);
        }
    }
}

#[test]
fn only_a_whole_rel32_branch_decodes() {
    let others: [&[u8]; 7] = [
        &[],
        &[0xe8, 0, 0, 0],
        &[0xe8, 0, 0, 0, 0, 0],
        &[0xeb, 0, 0x90, 0x90, 0x90],
        &[0xff, 0x15, 0, 0, 0],
        &[0x66, 0xe8, 0, 0, 0],
        &[0x0f, 0x84, 0, 0, 0],
    ];
    for bytes in others {
        assert_eq!(site::decode(bytes), None, "{bytes:x?}");
    }
}

#[test]
fn a_patch_lies_within_eight_aligned_bytes() {
    for origin in ORIGIN..ORIGIN + 64 {
        assert_eq!(site::is_patchable(origin), (origin - 4) / 8 == (origin - 1) / 8);
    }
}

#[test]
fn a_branch_is_short_exactly_when_it_fits() {
    for (gap, forwards, backwards) in [(124, 2, 2), (125, 2, 5), (127, 2, 5), (128, 6, 5)] {
        let mut assembler = Assembler::default();
        let (start, end) = (assembler.label(), assembler.label());
        assembler.bind(start);
        assembler.jump_if(Condition::EQUAL, Target::Label(end));
        (0..gap).for_each(|_| assembler.ret());
        assembler.bind(end);
        assembler.jump(Target::Label(start));
        assert_eq!(assembler.relax(), forwards + gap + backwards);
        assert!(assembler.fix_up(0x1000));
        let text = disassemble(assembler.bytes(), 0x1000);
        assert!(
            text.starts_with(&format!("0x1000  je {:#x}\n", 0x1000 + forwards + gap)),
            "{text}"
        );
        assert!(text.ends_with("jmp 0x1000\n"), "{text}");
    }
}

#[test]
fn with_the_erratum_no_jump_meets_a_32_byte_boundary() {
    let guard = |n: u64| CachedCase {
        key: (n << (5 * n)).into(),
        action: Action::call(CodePtr(ORIGIN + 4096 * n)),
        counter: None,
    };
    let guards = Vec::from_iter((1..=12).map(guard));
    let meetings = |has_jump_erratum, count: usize, at: u64| {
        let layout = Layout { has_jump_erratum, ..Layout::bare(abi::LINUX.registers()) };
        let plan = Plan { guards: &guards[..count], otherwise: Otherwise::Miss, remainder: None };
        let stub = Routine::Stub { plan, tables: &[], origin: Origin::ReturnAddress, miss: ORIGIN };
        let mut lowering = Lowering::new(layout.into());
        let code = Vec::from_iter(Decoder::with_ip(
            64,
            lowering.lower(stub, at),
            at,
            DecoderOptions::NONE,
        ));
        // Literals follow the last jump. A compare counts as part of the jump that it fuses with.
        let last = code.iter().position(|it| it.mnemonic() == Mnemonic::Jmp).unwrap();
        let start = |index: usize| match code[index].mnemonic() {
            Mnemonic::Jmp => Some(code[index].ip()),
            Mnemonic::Je | Mnemonic::Jne => Some(code[index - 1].ip()),
            _ => None,
        };
        (0..=last)
            .filter(|&it| start(it).is_some_and(|start| start / 32 != code[it].next_ip() / 32))
            .count()
    };
    let all = |has_erratum| -> usize {
        (1..=12)
            .flat_map(|count| {
                [16, 32].map(|offset| meetings(has_erratum, count, ORIGIN + 1024 + offset))
            })
            .sum()
    };
    assert_eq!(all(true), 0);
    assert!(all(false) > 12);
}
