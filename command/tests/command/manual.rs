//! The manual keeps up with the code.

use std::fs;

use mca_btl_verbs::protocol::counters::COUNTERS;
use mca_btl_verbs::settings::{self, Given, PREFIX};

use crate::{btl_verbs, run};

#[test]
fn the_parameter_reference_is_the_generated_one() {
    let generated = run(btl_verbs().arg("parameters")).stdout;
    assert!(generated.contains("| `ib_timeout` | `18` |") && generated.contains("| `puts` |"));
    assert!(
        generated == fs::read_to_string("../docs/parameters.md").unwrap(),
        "run: cargo run -q --bin btl-verbs -- parameters > docs/parameters.md"
    );
}

#[test]
fn the_manual_names_only_real_parameters_and_counters() {
    let pages = fs::read_dir("../docs").unwrap().map(|entry| entry.unwrap().path());
    for page in pages.filter(|path| path.extension() == Some("md".as_ref())) {
        let text = fs::read_to_string(&page).unwrap();
        let words = text.split(|c: char| !c.is_ascii_lowercase() && c != '_');
        for short in words.filter_map(|word| word.strip_prefix(PREFIX)) {
            let known = short.is_empty()
                || settings::parameter_named(&format!("{PREFIX}{short}")).is_some()
                || COUNTERS.iter().any(|counter| counter.name == short);
            assert!(known, "{} names {PREFIX}{short}", page.display());
        }
    }
}

#[test]
fn the_tuning_files_are_valid_with_every_suggestion_uncommented() {
    for entry in fs::read_dir("../mca-params").unwrap() {
        let text = fs::read_to_string(entry.unwrap().path()).unwrap().replace("# --mca", "--mca");
        let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        // Open MPI 5 refuses `name = value` in a file for `--tune`.
        let pairs = lines.map(|line| line.strip_prefix("--mca ").unwrap().split_once(' ').unwrap());
        let pairs: Vec<_> =
            pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        assert_eq!(settings::misspellings(pairs.iter().map(|(name, _)| name.clone())), [""; 0]);
        let resolved = settings::resolve(|wanted| {
            let (_, value) = pairs.iter().find(|(name, _)| name == wanted)?;
            Some(Given { value: value.clone(), origin: "file".into() })
        });
        assert_eq!(resolved.unwrap().warnings, [""; 0]);
    }
}
