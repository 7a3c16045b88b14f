//! The manual keeps up with the code.

use std::fs;

use mca_btl_verbs::protocol::counters::COUNTERS;
use mca_btl_verbs::settings::{self, Given, PREFIX, file};

use crate::{btl_verbs, run};

#[test]
fn the_parameter_reference_is_the_generated_one() {
    let generated = run(btl_verbs().arg("parameters")).stdout;
    assert!(generated.contains("| `ib_timeout` | `18` |") && generated.contains("| `puts` |"));
    assert!(
        generated == fs::read_to_string("docs/parameters.md").unwrap(),
        "run: cargo run -q -- parameters > docs/parameters.md"
    );
}

#[test]
fn the_manual_page_has_every_subcommand_and_option() {
    let page = fs::read_to_string("packaging/btl-verbs.1").unwrap().replace("\\-", "-");
    let overview = run(btl_verbs().arg("--help")).stdout;
    let listed = overview.split_once("Commands:\n").unwrap().1.lines();
    let subcommands = listed.map_while(|line| line.split_whitespace().next());
    for subcommand in subcommands.filter(|name| *name != "help") {
        assert!(page.contains(&format!(".SS {subcommand}\n")), "{subcommand}");
        let help = run(btl_verbs().args([subcommand, "--help"])).stdout;
        let options = help.lines().filter_map(|line| line.split_whitespace().next());
        for option in options.filter(|word| word.starts_with("--")) {
            assert!(page.contains(&format!(".TP\n\\fB{option}\\fR")), "{subcommand} {option}");
        }
    }
}

#[test]
fn the_manual_names_only_real_parameters_and_counters() {
    let pages = fs::read_dir("docs").unwrap().map(|entry| entry.unwrap().path());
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
    for entry in fs::read_dir("mca-params").unwrap() {
        let text = fs::read_to_string(entry.unwrap().path()).unwrap().replace("# --mca", "--mca");
        let mut pairs = Vec::new();
        for line in file::parse(&text) {
            match line.item {
                // Open MPI 5 refuses `name = value` in a file for `--tune`.
                file::Item::Parameter { name, value } if line.style == file::Style::Options => {
                    pairs.push((name, value))
                }
                other => assert!(matches!(other, file::Item::Blank | file::Item::Comment(_))),
            }
        }
        assert_eq!(settings::misspellings(pairs.iter().map(|(name, _)| name.clone())), [""; 0]);
        let resolved = settings::resolve(|wanted| {
            let (_, value) = pairs.iter().find(|(name, _)| name == wanted)?;
            Some(Given { value: value.clone(), origin: "file".into() })
        });
        assert_eq!(resolved.unwrap().warnings, [""; 0]);
    }
}
