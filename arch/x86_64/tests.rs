//! Tests of the x86-64 patch points and of the assembler's branches.

use super::encode::{Assembler, JumpCondition, JumpTarget};
use super::{disassemble, site};
use crate::arch::Branch;

const ORIGIN: u64 = 1 << 40;

#[test]
fn a_patch_is_exact_or_refused() {
    let lowest = ORIGIN - (1 << 31);
    let highest = ORIGIN + (1 << 31) - 1;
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
        let start = assembler.label();
        let end = assembler.label();
        assembler.bind(start);
        assembler.jump_if(JumpCondition::EQUAL, JumpTarget::Label(end));
        for _ in 0..gap {
            assembler.ret();
        }
        assembler.bind(end);
        assembler.jump(JumpTarget::Label(start));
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
