//! The parts of the `btl-verbs` command that need no device. `tests/jobs` has the rest.

mod manual;
mod migrate;

use std::process::Command;

struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

fn run(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    Outcome { status: output.status.code(), stdout, stderr }
}

fn btl_verbs() -> Command {
    Command::new(env!("CARGO_BIN_EXE_btl-verbs"))
}
