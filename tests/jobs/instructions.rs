//! The release build's own instructions for a common operation stay within a budget.

use std::path::Path;

use bed::instructions::{self, Case, Count};
use bed::{Adapter, Bed, Job};

use crate::stage::{HOST_MPI, take_turn};

/// On a busy machine a rank can stall until a timer acts, which adds to a run.
const MAX_RUNS: usize = 6;

/// On a device that promises no order, then on one that does. Each is a few percent above the count at most.
fn budgets(case: Case) -> [u64; 2] {
    match case {
        Case::Lone => [500, 440],
        Case::Burst => [200, 190],
        Case::Idle => [113, 113],
        Case::Put => [250, 250],
        Case::Get => [263, 263],
        Case::Long => [1130, 1065],
    }
}

fn check(name: &str, promises_order: bool) {
    let _turn = take_turn();
    let adapter = Adapter { promises_order, two_daemons: true, ..Adapter::default() };
    let bed = Bed::adapter(adapter).unwrap();
    let profiles = Path::new(env!("CARGO_TARGET_TMPDIR")).join("instructions").join(name);
    let launch = |program: &Path, arguments: &[String]| {
        Job::new(&HOST_MPI, program).args(arguments).run(&bed)?.checked().map(drop)
    };

    let mut over_budget = Case::ALL.to_vec();
    for _ in 0..MAX_RUNS {
        println!("\n{name}: profiles for callgrind_annotate are in {}", profiles.display());
        for count in instructions::count(&HOST_MPI, &Case::ALL, &profiles, launch).unwrap() {
            let Count { case, transport, all } = count;
            let budget = budgets(case)[usize::from(promises_order)];
            println!(
                "{:<6}{transport:>5} of a budget of {budget:>4}; {all:>5} in all",
                case.name()
            );
            over_budget.retain(|&other| other != case || transport > budget);
        }
        if over_budget.is_empty() {
            return;
        }
    }
    panic!("over budget in every run: {over_budget:?}");
}

#[test]
fn stay_within_budget_with_no_promise_of_order() {
    check("unpromised", false);
}

#[test]
fn stay_within_budget_with_the_promise() {
    check("promised", true);
}
