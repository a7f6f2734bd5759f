//! What both backends promise alike, about thunks, patch points, prefixes and the reach of
//! branches.

/// Defines the tests for one backend. The backends have the same functions, but share no trait.
macro_rules! common_tests {
    ($name:ident, $backend:ident) => {
        mod $name {
            use crate::arch::Branch;
            use crate::arch::tests::*;
            use crate::arch::$backend::{abi::LINUX as ABI, disassemble, lower::Lowering, site};

            #[test]
            fn a_thunk_is_padded_and_patchable() {
                let mut lowering = Lowering::new(plain(&ABI).into());
                let thunk = lowering.lower(Routine::Thunk { miss: MISS }, AT);
                assert_eq!(thunk.len(), site::THUNK_BYTES);
                assert!(thunk.starts_with(&site::LANDING_PAD));
                let branch = &thunk[..site::THUNK_ORIGIN];
                let origin = AT + site::THUNK_ORIGIN as u64;
                assert_eq!(decode_last(branch, origin), (Branch::Jump, MISS));
                assert!(site::is_patchable(origin));
            }

            #[test]
            fn a_sequence_is_the_shortest_patchable_branch_to_itself() {
                let length = site::BRANCH_BYTES as u64;
                for at in (AT..AT + 64).filter(|&at| site::is_aligned(at)) {
                    for branch in [Branch::Call, Branch::Jump] {
                        let bytes = site::sequence(&[], branch, at);
                        let origin = at + bytes.len() as u64;
                        assert_eq!(
                            (at + length..).find(|&end| site::is_patchable(end)),
                            Some(origin)
                        );
                        assert_eq!(decode_last(&bytes, origin), (branch, origin - length));
                        let text = disassemble(&bytes, at);
                        let padding = usize::from(bytes.len() > site::BRANCH_BYTES);
                        assert_eq!(text.lines().count(), 1 + padding, "{text}");
                        // iced prints the two-byte NOP under its old name.
                        let nops = text.replace("xchg ax, ax", "nop").matches("nop").count();
                        assert_eq!(nops, padding, "{text}");
                    }
                }
            }

            #[test]
            fn a_stub_reaches_a_target_at_any_distance() {
                let at = 1 << 40;
                let mut lowering = Lowering::new(numbered(&ABI).into());
                let edges = [1 << 20, 1 << 27, site::REACH, (1 << 31) - (1 << 15), 1 << 31];
                for edge in edges.into_iter().flat_map(|edge| [at - edge, at + edge]) {
                    for code in (edge - 32..edge + 32).step_by(4) {
                        let cases = &[call(1, code), call(5, NEAR), call(9, code)];
                        let plan = Plan { cases, otherwise: Otherwise::Miss, remainder: None };
                        let routine = Routine::Stub {
                            plan,
                            tables: &[],
                            origin: OriginSource::Register,
                            miss: at,
                        };
                        let text = disassemble(lowering.lower(routine, at), at);
                        // On aarch64 a far address is built in pieces, and so is not in the text.
                        let jumps_through_register = text.matches("br x17").count() == 2;
                        assert!(
                            jumps_through_register || text.contains(&format!("{code:#x}\n")),
                            "{text}"
                        );
                    }
                }
            }

            #[test]
            fn a_prefix_that_does_not_fit_or_reach_is_refused() {
                let origin = OriginSource::ReturnAddress;
                assert!(prefix!($backend, numbered, origin, 7, MISS, 16).is_some());
                assert_eq!(prefix!($backend, plain, origin, CLASS, MISS, 16), None);
                assert_eq!(prefix!($backend, tagged, origin, CLASS, MISS, 32), None);
                assert_eq!(prefix!($backend, plain, origin, CLASS, FAR, 32), None);
            }

            #[test]
            fn a_tail_call_loads_its_own_end() {
                let origin_load = site::origin_load(ABI.scratch[0]);
                for at in (AT..AT + 16).filter(|&at| site::is_aligned(at)) {
                    let bytes = site::sequence(&origin_load, Branch::Jump, at);
                    let origin = at + bytes.len() as u64;
                    let text = disassemble(&bytes, at);
                    assert!(
                        site::is_patchable(origin) && text.contains(&format!("{origin:#x}")),
                        "{text}"
                    );
                }
            }

            /// The kind and the target of the branch with which `bytes` end, at `origin`.
            fn decode_last(bytes: &[u8], origin: u64) -> (Branch, u64) {
                let branch = site::decode(&bytes[bytes.len() - site::BRANCH_BYTES..]).unwrap();
                (branch, site::target(u32::from_le_bytes(*bytes.last_chunk().unwrap()), origin))
            }
        }
    };
}

common_tests!(on_x86_64, x86_64);
common_tests!(on_aarch64, aarch64);
