//! Shows that the models can fail. Each switch in the library (see `src/mutant.rs`) turns off one
//! safeguard, and a model must then fail in the way that the safeguard prevents.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

/// A switch, and a model that must catch it.
struct Mutant {
    name: &'static str,
    model: &'static str,
    /// The model's output has one of these. A failure of any other kind does not count.
    symptoms: &'static [&'static str],
}

/// A switch appears more than once if several models rely on its safeguard.
const MUTANTS: &[Mutant] = &[
    Mutant {
        name: "stub-not-flushed",
        model: "linking::racing_misses_for_one_class",
        symptoms: &["ran a trap"],
    },
    Mutant {
        name: "patch-not-flushed",
        model: "invalidation::hit_against_invalidate",
        symptoms: &["wrong method", "not attached"],
    },
    Mutant {
        name: "edit-not-noted",
        model: "invalidation::hit_against_invalidate",
        symptoms: &["wrong method", "ran a trap"],
    },
    Mutant {
        name: "tick-read-with-no-fence",
        model: "sharding::an_epoch_against_a_transition",
        symptoms: &["ran a trap"],
    },
    Mutant {
        name: "batch-with-no-barrier",
        model: "invalidation::hit_against_invalidate",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "no-barrier-if-nothing-removed",
        model: "invalidation::two_invalidators",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "overtaken-answer-cached",
        model: "invalidation::miss_against_invalidate",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "epoch-with-no-barrier",
        model: "reclamation::reclaim_and_reuse_against_a_caller",
        symptoms: &["ran a trap", "wrong method"],
    },
    Mutant {
        name: "no-grace-period",
        model: "reclamation::reclaim_and_reuse_against_a_caller",
        symptoms: &["ran a trap", "wrong method"],
    },
    Mutant {
        name: "newer-stubs-reclaimed",
        model: "reclamation::unlinking_after_the_epoch_against_a_caller",
        symptoms: &["ran a trap"],
    },
    Mutant {
        name: "buckets-published-relaxed",
        model: "peeks::a_peek_against_a_growing_table",
        symptoms: &["Causality violation"],
    },
    Mutant {
        name: "buckets-freed-at-once",
        model: "peeks::a_peek_against_a_growing_table",
        symptoms: &[
            "wrong method",
            "index out of bounds",
            "shift right with overflow",
            "misaligned",
            "SIGSEGV",
        ],
    },
    Mutant {
        name: "bucket-not-emptied",
        model: "peeks::a_peek_after_another_threads_invalidate",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "case-set-freed-at-once",
        model: "peeks::a_peek_against_invalidate_and_reclaim",
        symptoms: &["wrong method", "SIGSEGV", "SIGABRT"],
    },
    Mutant {
        name: "key-stored-relaxed",
        model: "tables::adding_a_key_against_its_reader",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "bucket-reused-at-once",
        model: "tables::reusing_a_slot_against_a_reader_of_its_old_key",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "outgrown-table-not-emptied",
        model: "tables::a_stub_for_the_next_table_against_invalidate",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "key-left-in-outgrown-table",
        model: "tables::a_superseded_table_against_invalidate",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "stub-drops-its-tables",
        model: "tables::a_superseded_table_against_reclaim",
        symptoms: &["index out of bounds"],
    },
    Mutant {
        name: "retarget-ignores-later-sweeps",
        model: "sharding::a_retarget_against_the_invalidation_of_its_new_target",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "tables-swept-last",
        model: "sharding::an_answer_that_moves_to_a_site_against_invalidate",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "tables-listed-last",
        model: "sharding::an_answer_that_moves_to_a_site_against_visit",
        symptoms: &["lost an answer"],
    },
    Mutant {
        name: "overtaken-answer-in-table",
        model: "sharding::a_miss_for_the_table_against_invalidate",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "shards-counted-unlocked",
        model: "sharding::a_new_shard_against_invalidate",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "sweep-trusts-its-list",
        model: "sharding::sites_that_change_between_the_steps_of_a_sweep",
        symptoms: &["a live record"],
    },
    Mutant {
        name: "miss-trusts-its-patch-point",
        model: "sharding::a_patch_point_that_is_used_again_against_its_miss",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "stub-released-before-patch",
        model: "sharding::an_epoch_against_a_transition",
        symptoms: &["ran a trap"],
    },
    Mutant {
        name: "no-second-look-for-stub",
        model: "sharding::two_shards_make_one_stub",
        symptoms: &["not shared"],
    },
    Mutant {
        name: "prefix-not-claimed",
        model: "sharding::two_families_want_one_prefix",
        symptoms: &["two guards", "wrong kind of code"],
    },
    Mutant {
        name: "batch-with-no-barrier",
        model: "relocation::a_stopped_thread_runs_no_stub_that_it_fetched_before",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "parked-miss-not-overtaken",
        model: "relocation::a_parked_miss_against_a_collection",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "handler-with-no-barrier",
        model: "handlers::a_new_handler_is_run_from_a_record_and_after_a_miss",
        symptoms: &["ran a trap"],
    },
    Mutant {
        name: "no-fence-after-key",
        model: "ordering::running_an_action_against_an_added_property",
        symptoms: &["a new shape with an old slot"],
    },
    Mutant {
        name: "slot-body-not-flushed",
        model: "gates::arming_against_a_caller",
        symptoms: &["wrong kind of code"],
    },
    Mutant {
        name: "gate-opened-before-body",
        model: "gates::arming_against_a_caller",
        symptoms: &["wrong kind of code"],
    },
    Mutant {
        name: "gate-left-open",
        model: "gates::disarming_against_a_caller",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "slot-rewritten-at-once",
        model: "gates::arming_again_against_a_caller",
        symptoms: &["rewritten while it ran"],
    },
    Mutant {
        name: "epoch-with-no-barrier",
        model: "gates::arming_again_after_a_closing_with_no_barrier",
        symptoms: &["rewritten while it ran"],
    },
    Mutant {
        name: "slot-closed-long-ago",
        model: "gates::closing_after_the_epoch_against_a_caller",
        symptoms: &["rewritten while it ran"],
    },
    Mutant {
        name: "gate-written-with-body",
        model: "gates::arming_against_a_caller",
        symptoms: &["wrong kind of code"],
    },
    Mutant {
        name: "open-slot-rewritten",
        model: "slots::a_guard_becoming_a_probe_against_a_caller",
        symptoms: &["rewritten while it ran", "wrong kind of code"],
    },
    Mutant {
        name: "probe-outlives-a-case",
        model: "slots::losing_one_case_of_a_probe_against_a_caller",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "newer-slot-tables-freed",
        model: "slots::dropping_a_probe_after_the_epoch_against_a_caller",
        symptoms: &["index out of bounds"],
    },
    Mutant {
        name: "slot-keeps-profile-only-case",
        model: "slots::a_slot_keeps_no_case_that_its_megamorphic_site_has_only_for_its_profile",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "watches-swept-first",
        model: "watches::watching_a_case_against_invalidate",
        symptoms: &["lost a redefinition"],
    },
    Mutant {
        name: "watch-ignores-history",
        model: "watches::watching_a_case_against_invalidate",
        symptoms: &["lost a redefinition"],
    },
    Mutant {
        name: "watch-ignores-site",
        model: "watches::watching_a_case_against_invalidate",
        symptoms: &["lost a redefinition"],
    },
    Mutant {
        name: "fired-watchpoint-opened",
        model: "watches::attaching_a_watchpoint_against_invalidate",
        symptoms: &["passed a fired"],
    },
    Mutant {
        name: "watches-fired-unlocked",
        model: "watches::two_invalidators_fire_a_watch_once",
        symptoms: &["passed a fired"],
    },
    Mutant {
        name: "batch-with-no-barrier",
        model: "watches::two_invalidators_fire_a_watch_once",
        symptoms: &["passed a fired"],
    },
    Mutant {
        name: "batch-with-no-barrier",
        model: "watches::dropping_a_watchpoint_and_invalidating_against_a_caller",
        symptoms: &["passed a dropped"],
    },
    Mutant {
        name: "patch-not-flushed",
        model: "reclamation::freeing_a_method_now_against_a_caller",
        symptoms: &["wrong method", "ran a trap"],
    },
    Mutant {
        name: "newer-families-reclaimed",
        model: "retiring::the_next_family_against_a_reclaim",
        symptoms: &["wrong kind of code", "ran a trap"],
    },
    Mutant {
        name: "shard-unlisted-with-garbage",
        model: "reclamation::new_garbage_in_a_shard_against_a_reclaim",
        symptoms: &["lost garbage"],
    },
    Mutant {
        name: "shard-unlisted-with-idle-stubs",
        model: "reclamation::a_newly_idle_stub_against_a_reclaim",
        symptoms: &["lost garbage"],
    },
    Mutant {
        name: "tables-unlisted-unlocked",
        model: "reclamation::new_garbage_in_a_table_against_a_reclaim",
        symptoms: &["lost garbage"],
    },
    Mutant {
        name: "slot-map-published-empty",
        model: "gates::a_signal_handler_against_a_growing_map_of_slots",
        symptoms: &["lost a slot"],
    },
    Mutant {
        name: "cold-case-linked-relaxed",
        model: "cold::a_growing_site_against_a_caller",
        symptoms: &["Causality violation"],
    },
    Mutant {
        name: "cold-case-freed-at-once",
        model: "cold::becoming_hot_and_reclaiming_against_a_caller",
        symptoms: &["index out of bounds"],
    },
    Mutant {
        name: "no-grace-period",
        model: "cold::unlinking_cases_against_a_caller_that_passes_them",
        symptoms: &["index out of bounds"],
    },
    Mutant {
        name: "cold-cases-left-in-table",
        model: "cold::invalidate_against_a_caller",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "cold-cases-not-relocated",
        model: "relocation::a_collection_moves_cold_cases",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "handler-with-no-barrier",
        model: "handlers::a_handler_is_run_from_a_cold_case",
        symptoms: &["ran a trap"],
    },
    Mutant {
        name: "miss-trusts-its-patch-point",
        model: "sharding::a_remembered_patch_point_that_is_used_again_against_its_miss",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "epoch-with-no-barrier",
        model: "trials::the_start_of_a_trial_against_a_caller",
        symptoms: &["ran a trap"],
    },
    Mutant {
        name: "case-set-freed-at-once",
        model: "trials::the_start_of_a_trial_against_a_lookup",
        symptoms: &["wrong method", "SIGSEGV"],
    },
    Mutant {
        name: "case-set-freed-at-once",
        model: "trials::a_verdict_against_a_call_and_a_lookup_that_hit",
        symptoms: &["wrong method", "SIGSEGV"],
    },
    Mutant {
        name: "gate-left-open",
        model: "slots::the_start_of_a_trial_against_a_caller",
        symptoms: &["does not compare"],
    },
    Mutant {
        name: "watch-ignores-site",
        model: "trials::watching_a_case_around_a_verdict_against_invalidate",
        symptoms: &["lost a redefinition"],
    },
    Mutant {
        name: "watches-swept-first",
        model: "trials::watching_a_case_around_a_verdict_against_invalidate",
        symptoms: &["lost a redefinition"],
    },
    Mutant {
        name: "tables-unlisted-unlocked",
        model: "reclamation::a_new_answer_to_review_against_a_reclaim",
        symptoms: &["lost an alarm"],
    },
    Mutant {
        name: "seen-answer-not-swept",
        model: "trials::seeing_a_receiver_against_invalidate",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "forgotten-case-not-reported",
        model: "trials::a_verdict_against_the_invalidation_of_a_case_that_was_shown",
        symptoms: &["lost a redefinition"],
    },
    Mutant {
        name: "watches-swept-first",
        model: "trials::a_verdict_against_the_invalidation_of_a_case_that_was_shown",
        symptoms: &["lost a redefinition"],
    },
    Mutant {
        name: "visit-with-no-barrier",
        model: "trials::forgetting_a_rare_case_against_visit",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "hidden-answer-not-swept",
        model: "eviction::showing_a_hidden_answer_against_invalidate",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "stubs-keep-evicted-answer",
        model: "eviction::evicting_against_invalidate",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "evicted-answer-freed-at-once",
        model: "eviction::evicting_from_a_full_table_against_a_reader",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "young-case-not-noted",
        model: "relocation::a_new_case_against_a_minor_collection",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "young-record-not-noted",
        model: "relocation::a_new_answer_in_a_table_against_a_minor_collection",
        symptoms: &["wrong method"],
    },
    Mutant {
        name: "young-record-not-noted",
        model: "relocation::a_new_condition_against_a_minor_collection",
        symptoms: &["lost a redefinition"],
    },
    Mutant {
        name: "every-engine-tidies",
        model: "tidying::a_miss_that_leaves_much_garbage_against_a_caller",
        symptoms: &["ran a trap", "freed while it ran"],
    },
    Mutant {
        name: "epoch-with-no-barrier",
        model: "tidying::the_only_thread_runs_no_stub_that_it_has_freed",
        symptoms: &["ran a trap"],
    },
    Mutant {
        name: "every-engine-rewrites-slots-at-once",
        model: "slots::becoming_hot_against_a_caller",
        symptoms: &["rewritten while it ran", "wrong kind of code"],
    },
    Mutant {
        name: "own-thread-keeps-old-gate",
        model: "slots::the_only_thread_runs_no_body_that_it_has_replaced",
        symptoms: &["wrong kind of code"],
    },
];

impl Mutant {
    /// Runs the model in a process of its own, since a mutant may crash it. An error says why the
    /// mutant does not count as caught.
    fn check_caught(&self) -> Result<(), String> {
        let Mutant { name, model, symptoms } = self;
        let run = Command::new(std::env::current_exe().unwrap())
            // Output is not captured, since a second panic while loom unwinds would lose the first.
            .args(["--exact", model, "--nocapture"])
            .env("PICACHE_MUTANT", name)
            .env("RUST_BACKTRACE", "0")
            .output()
            .unwrap();
        if run.status.success() {
            return Err(format!("{name}: {model} did not notice"));
        }
        let output = format!("{}\n{}", String::from_utf8_lossy(&run.stderr), run.status);
        if !symptoms.iter().any(|symptom| output.contains(symptom)) {
            return Err(format!("{name}: {model} said none of {symptoms:?}, but:\n{output}"));
        }
        Ok(())
    }
}

#[test]
fn a_model_catches_each_mutant() {
    let escaped: Vec<_> = MUTANTS.iter().filter_map(|mutant| mutant.check_caught().err()).collect();
    assert!(escaped.is_empty(), "{}", escaped.join("\n"));
}

/// Adds the name of each switch in the Rust files under `directory`.
fn find_switches(directory: &Path, names: &mut BTreeSet<String>) {
    for entry in directory.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            find_switches(&path, names);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let source = std::fs::read_to_string(&path).unwrap();
            let lines = source.lines().filter(|line| !line.trim_start().starts_with("//"));
            let code: String = lines.flat_map(str::split_whitespace).collect();
            for opening in ["mutant!(\"", "safeguard!(\""] {
                for rest in code.split(opening).skip(1) {
                    names.insert(rest.split_once('"').unwrap().0.to_owned());
                }
            }
        }
    }
}

#[test]
fn each_switch_in_the_source_is_listed() {
    let mut in_source = BTreeSet::new();
    find_switches(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &mut in_source);
    let listed: BTreeSet<_> = MUTANTS.iter().map(|mutant| mutant.name.to_owned()).collect();
    assert_eq!(in_source, listed);
}
