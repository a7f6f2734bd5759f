//! Tests of the aarch64 encoder, patch points and flush. yaxpeax-arm decodes every instruction that
//! the encoder has, at the limits of its operands.

use super::encode::Transfer::{Load, LoadSigned, Store};
use super::encode::instruction::{self as encode, Move, ZERO};
use super::encode::{Assembler, JumpCondition, Op};
use super::flush::{CacheType, Operation};
use super::{disassemble, site};
use crate::arch::Branch;
use crate::stubs::program::Size::{Bits8, Bits16, Bits32, Bits64};

const AT: u64 = 0x1000_0000;

/// The assembly for one instruction, without its address.
fn text(encoded: u32) -> String {
    let line = disassemble(&encoded.to_le_bytes(), AT);
    line.split_once("  ").unwrap().1.trim_end().to_owned()
}

/// Checks that each encoded instruction disassembles to the text beside it.
#[track_caller]
fn check(cases: &[(u32, &str)]) {
    let (found, wanted): (Vec<_>, Vec<_>) =
        cases.iter().map(|&(encoded, wanted)| (text(encoded), wanted)).unzip();
    assert_eq!(found, wanted);
}

#[test]
fn fixed_and_register_forms() {
    check(&[
        (encode::RET, "ret"),
        (encode::jump_through(17), "br x17"),
        (encode::registers(Op::Add, 0, 30, 17, 63), "add x0, x30, x17, lsl #63"),
        (encode::registers(Op::Subs, 30, 0, 1, 0), "subs x30, x0, x1"),
        (encode::registers(Op::Subs, ZERO, 17, 30, 0), "cmp x17, x30"),
        (encode::registers(Op::And, 1, 2, 30, 0), "and x1, x2, x30"),
        (encode::registers(Op::Ands, ZERO, 30, 0, 0), "tst x30, x0"),
        (encode::registers(Op::Orr, 30, ZERO, 0, 0), "mov x30, x0"),
        (encode::multiply(0, 30, 17), "mul x0, x30, x17"),
        (encode::registers(Op::Eor, 30, 1, 17, 0), "eor x30, x1, x17"),
        (encode::compare32(30, 1), "cmp w30, w1"),
        (encode::shift_right_signed(30, 1, 32), "asr x30, x1, #0x20"),
        (encode::shift_left(0, 30, 1), "lsl x0, x30, #0x1"),
        (encode::shift_left(30, 0, 63), "lsl x30, x0, #0x3f"),
        (encode::shift_left(1, 2, 0), "lsr x1, x2, #0x0"),
        (encode::extract_bits(0, 30, 4, 3), "ubfx x0, x30, #0x4, #0x3"),
        (encode::shift_right(0, 30, 1), "lsr x0, x30, #0x1"),
        (encode::shift_right(30, 0, 63), "lsr x30, x0, #0x3f"),
        (encode::move_half(Move::Zeroing, 30, 0xffff, 0), "mov x30, #0xffff"),
        (encode::move_half(Move::Zeroing, 0, 1, 3), "mov x0, #0x1000000000000"),
        (encode::move_half(Move::Inverted, 0, 0xffff, 1), "mov x0, #0xffffffff0000ffff"),
        (encode::move_half(Move::Keeping, 30, 0xffff, 3), "movk x30, #0xffff, lsl #48"),
        (encode::transfer_indexed(Load, Bits64, 0, 30, 17), "ldr x0, [x30, x17]"),
        (encode::transfer_indexed(Load, Bits32, 30, 0, 1), "ldr w30, [x0, x1]"),
        (encode::transfer_indexed(Store, Bits8, 30, 0, 1), "strb w30, [x0, x1]"),
        (encode::transfer_scaled(Store, Bits16, 30, 0, 1), "strh w30, [x0, x1, lsl #1]"),
        (encode::transfer_scaled(LoadSigned, Bits32, 30, 0, 1), "ldrsw x30, [x0, x1, lsl #2]"),
        (encode::transfer(LoadSigned, Bits8, 30, 17, -1).unwrap(), "ldursb x30, [x17, #-0x1]"),
        (encode::transfer(LoadSigned, Bits16, 30, 17, 2).unwrap(), "ldrsh x30, [x17, #0x2]"),
        (encode::ORDER_LOADS, "dmb ishld"),
        (encode::transfer(Store, Bits64, 30, 17, 0).unwrap(), "str x30, [x17]"),
        (encode::transfer(Store, Bits32, ZERO, 17, -3).unwrap(), "stur wzr, [x17, #-0x3]"),
        (encode::transfer(Load, Bits8, 30, 17, 4095).unwrap(), "ldrb w30, [x17, #0xfff]"),
        (encode::rotate_left(30, 1, 25), "ror x30, x1, #0x27"),
        (encode::NOP, "nop"),
        (encode::ORDER_STORES, "dmb ishst"),
    ]);
}

#[test]
fn arithmetic_immediates() {
    let add = |value: i64| encode::immediate(Op::Add, 0, 30, value as u64);
    let compare = |value: i64| encode::immediate(Op::Subs, ZERO, 30, value as u64);
    check(&[
        (add(0xfff).unwrap(), "add x0, x30, #0xfff"),
        (add(0x1000).unwrap(), "add x0, x30, #0x1, lsl #12"),
        (add(0xff_f000).unwrap(), "add x0, x30, #0xfff, lsl #12"),
        (add(-0xfff).unwrap(), "sub x0, x30, #0xfff"),
        (compare(0).unwrap(), "cmp x30, #0x0"),
        (compare(-0xff_f000).unwrap(), "cmn x30, #0xfff, lsl #12"),
        (encode::immediate(Op::Subs, 17, 0, 1).unwrap(), "subs x17, x0, #0x1"),
    ]);
    for value in [0x1001, -0x1001, 0xff_f001, 0x100_0000, -0x100_0000, 1 << 32, i64::MIN] {
        assert_eq!((add(value), compare(value)), (None, None), "{value:#x}");
    }
}

#[test]
fn every_bitmask_encodes_and_near_misses_do_not() {
    let mut masks = std::collections::BTreeSet::new();
    for size in [2, 4, 8, 16, 32, 64] {
        for ones in 1..size {
            let run = (0..64).step_by(size).fold(0, |mask, at| mask | ((1u64 << ones) - 1) << at);
            masks.extend((0..64).map(|rotation| run.rotate_left(rotation)));
        }
    }
    assert_eq!(masks.len(), 5334);
    for &mask in &masks {
        check(&[
            (encode::immediate(Op::And, 0, 30, mask).unwrap(), &format!("and x0, x30, #{mask:#x}")),
            (encode::immediate(Op::Ands, ZERO, 1, mask).unwrap(), &format!("tst x1, #{mask:#x}")),
            (encode::immediate(Op::Orr, 30, 0, mask).unwrap(), &format!("orr x30, x0, #{mask:#x}")),
        ]);
    }
    for mask in masks.iter().step_by(13) {
        for other in (0..64).map(|bit| mask ^ 1 << bit) {
            let encodes = encode::immediate(Op::And, 0, 0, other).is_some();
            assert_eq!(encodes, masks.contains(&other), "{other:#x}");
        }
    }
}

#[test]
fn load_offsets() {
    let load = |width, offset| encode::transfer(Load, width, 30, 17, offset);
    check(&[
        (load(Bits64, 0).unwrap(), "ldr x30, [x17]"),
        (load(Bits64, 32760).unwrap(), "ldr x30, [x17, #0x7ff8]"),
        (load(Bits32, 16380).unwrap(), "ldr w30, [x17, #0x3ffc]"),
        (load(Bits64, 255).unwrap(), "ldur x30, [x17, #0xff]"),
        (load(Bits32, -256).unwrap(), "ldur w30, [x17, #-0x100]"),
    ]);
    for (width, offset) in [(Bits64, 32768), (Bits32, 16384), (Bits64, 260), (Bits32, -257)] {
        assert_eq!(load(width, offset), None, "{offset}");
    }
}

#[test]
fn conditional_branches_and_addresses() {
    let forms = [
        (JumpCondition::EQUAL, "b.eq", 20),
        (JumpCondition::EQUAL.inverted(), "b.ne", 20),
        (JumpCondition::HIGHER_OR_SAME, "b.hs", 20),
        (JumpCondition::LOWER_OR_SAME, "b.ls", 20),
        (JumpCondition::Zero(30), "cbz x30,", 20),
        (JumpCondition::Zero(0).inverted(), "cbnz x0,", 20),
        (JumpCondition::BitClear { register: 30, bit: 0 }, "tbz w30, #0x0,", 15),
        (JumpCondition::BitClear { register: 0, bit: 63 }.inverted(), "tbnz x0, #0x3f,", 15),
    ];
    for (condition, start, bits) in forms {
        let limit = 1i64 << bits;
        for distance in [-limit, limit - 4] {
            let wanted = format!("{start} {:#x}", AT.wrapping_add_signed(distance));
            check(&[(encode::branch_if(condition, distance).unwrap(), &wanted)]);
        }
        for distance in [-limit - 4, limit, 2] {
            assert_eq!(encode::branch_if(condition, distance), None);
        }
    }
    check(&[
        (encode::address(30, -(1 << 20)).unwrap(), "adr x30, 0xff00000"),
        (encode::address(0, (1 << 20) - 1).unwrap(), "adr x0, 0x100fffff"),
    ]);
    assert_eq!([-(1 << 20) - 1, 1 << 20].map(|distance| encode::address(0, distance)), [None; 2]);
}

#[test]
fn a_patch_is_exact_or_refused() {
    let origin = AT + 4;
    let lowest = AT - (1 << 27);
    let highest = AT + (1 << 27) - 4;
    for (branch, mnemonic) in [(Branch::Call, "bl"), (Branch::Jump, "b")] {
        for target in [lowest, origin - site::REACH, AT, origin + site::REACH, highest] {
            let encoded = site::patch_for(branch, origin, target).unwrap();
            check(&[(encoded, &format!("{mnemonic} {target:#x}"))]);
            assert_eq!(site::target(encoded, origin), target);
            assert_eq!(site::decode(&encoded.to_le_bytes()), Some(branch));
        }
        for target in [lowest - 4, highest + 4, AT + 2, AT + (1 << 32), u64::MAX - 3] {
            assert_eq!(site::patch_for(branch, origin, target), None);
        }
        assert_eq!(site::patch_for(branch, origin + 2, origin + 2), None);
    }
}

#[test]
fn only_a_whole_b_or_bl_decodes() {
    let conditional = encode::branch_if(JumpCondition::EQUAL, 0).unwrap();
    for encoded in [conditional, encode::jump_through(17), encode::RET, encode::TRAP] {
        assert_eq!(site::decode(&encoded.to_le_bytes()), None);
    }
    assert_eq!(site::decode(&[0, 0, 0x14]), None);
    assert_eq!(site::decode(&[0, 0, 0, 0x14, 0]), None);
}

#[test]
fn constants_take_the_fewest_instructions() {
    let cases = [
        (0, 1),
        (u64::MAX, 1),
        (0xffff_1234_ffff_ffff, 1),
        (0x0000_ffff_ffff_fff8, 1),
        (0x1234_0000_0000_5678, 2),
        (0xffff_ffff_1234_5678, 2),
        (0x7f00_1234_5678, 3),
        (0x1234_5678_9abc_def0, 4),
    ];
    for (value, count) in cases {
        let mut assembler = Assembler::default();
        assembler.constant(0, value);
        assert_eq!(assembler.bytes().len(), 4 * count, "{value:#x}");
    }
}

fn schedule(cache: CacheType, address: u64, len: usize) -> Vec<Operation> {
    let mut operations = Vec::new();
    cache.schedule(address, len, |operation| operations.push(operation));
    operations
}

#[test]
fn a_flush_does_what_idc_and_dic_leave_to_it_in_order() {
    use Operation::*;
    let clean = CleanData(0x1000);
    let invalidate = InvalidateInstructions(0x1000);
    let cases: [(u64, &[Operation]); 4] = [
        (0x8444_c004, &[clean, Complete, invalidate, Complete, Synchronize]),
        (0x9444_c004, &[Complete, invalidate, Complete, Synchronize]),
        (0xa444_c004, &[clean, Complete, Synchronize]),
        (0xb444_c004, &[Complete, Synchronize]),
    ];
    for (register, operations) in cases {
        assert_eq!(schedule(CacheType(register), 0x1004, 4), operations);
        assert_eq!(schedule(CacheType(register), 0x1004, 0), []);
    }
}

#[test]
fn a_flush_covers_each_line_of_an_unaligned_range_once() {
    for data_size in 3..=6 {
        for code_size in 3..=6 {
            for address in [0x1000, 0x1001, 0x101f, 0x107c, 0x10ff] {
                for len in [1, 2, 4, 31, 32, 33, 255, 256, 257, 700] {
                    check_lines(data_size, code_size, address, len);
                }
            }
        }
    }
}

/// Checks the flush of one range. A line of each cache has `4 << size` bytes.
fn check_lines(data_size: u64, code_size: u64, address: u64, len: u64) {
    let lines = |size: u64| {
        let bytes = 4 << size;
        (address / bytes..=(address + len - 1) / bytes).map(move |line| line * bytes)
    };
    let mut wanted = Vec::from_iter(lines(data_size).map(Operation::CleanData));
    wanted.push(Operation::Complete);
    wanted.extend(lines(code_size).map(Operation::InvalidateInstructions));
    wanted.extend([Operation::Complete, Operation::Synchronize]);
    let cache = CacheType(0x8000_c000 | data_size << 16 | code_size);
    assert_eq!(schedule(cache, address, len as usize), wanted);
}
