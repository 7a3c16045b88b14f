//! `btl-verbs migrate`.

use std::fs;

use crate::{Outcome, btl_verbs, run};

const OLD: &str = include_str!("files/openib.conf");
const NEW: &str = include_str!("files/verbs.conf");

fn migrate(contents: impl AsRef<[u8]>) -> Outcome {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("old.conf"), contents).unwrap();
    run(btl_verbs().args(["migrate", "old.conf"]).current_dir(&directory))
}

/// The new file without its comments.
#[track_caller]
fn settings(contents: impl AsRef<[u8]>) -> Vec<String> {
    let outcome = migrate(contents);
    assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
    outcome.stdout.lines().filter(|line| !line.starts_with('#')).map(Into::into).collect()
}

#[test]
fn a_site_file_is_translated_and_each_loss_explained() {
    let outcome = migrate(OLD);
    assert_eq!((outcome.status, outcome.stdout.as_str()), (Some(0), NEW));
    let dropped = outcome.stderr.lines().filter_map(|line| line.split_once(": dropped "));
    let places: Vec<_> = dropped.map(|(place, _)| place).collect();
    assert_eq!(places, ["old.conf:3", "old.conf:6", "old.conf:11"]);
}

#[test]
fn a_translated_file_is_left_as_it_is() {
    let outcome = migrate(NEW);
    assert_eq!((outcome.stdout.as_str(), outcome.stderr.as_str()), (NEW, ""));
}

#[test]
fn how_an_editor_saved_the_file_changes_nothing() {
    for saved in [
        OLD.replace('\n', "\r\n"),
        OLD.replace('\n', "\r"),
        format!("\u{feff}{OLD}"),
        OLD.trim_end().into(),
        OLD.replace(" = ", "="),
        OLD.replace(" = ", "\t=\t").replace('\n', " \n"),
        OLD.replace("= 4", "= \"4\"").replace("= openib,self,sm", "= 'openib, self, sm'"),
    ] {
        assert_eq!(migrate(&saved).stdout, NEW, "{saved:?}");
    }
}

#[test]
fn comments_are_kept_and_hide_what_they_hold() {
    let old = b"/* btl_openib_mtu = 1\n*/\n// caf\xe9\nbtl_openib_mtu = 5 # jumbo\n";
    let new = "# btl_openib_mtu = 1\n#\n# caf\u{fffd}\n# jumbo\nbtl_verbs_mtu = 5\n";
    assert_eq!(migrate(old).stdout, new);
}

#[test]
fn a_tune_file_stays_a_tune_file() {
    assert_eq!(
        settings("-mca btl openib -x PATH\n-x OMPI_MCA_btl_openib_if_include=\"a, b\"\n"),
        ["--mca btl verbs,self", "--mca pml ob1", "-x PATH", "--mca btl_verbs_if_include a,b"]
    );
}

#[test]
fn btl_lists_keep_their_intent() {
    for (old, new) in [
        ("self,vader,openib", "self,vader,verbs"),
        ("openib,tcp,self", "verbs,tcp,self"),
        ("smcuda,openib,self", "smcuda,verbs,self"),
        ("openib", "verbs,self"),
        ("^sm,tcp", "^sm,tcp"),
        ("^openib", "^openib"),
        ("^openib,smcuda", "^openib,smcuda"),
    ] {
        let expected = ["pml = ob1".to_string(), format!("btl = {new}")];
        assert_eq!(settings(format!("pml = ob1\nbtl = {old}\n")), expected);
    }
    assert!(migrate("btl = ^openib").stderr.contains("excludes openib but not verbs"));
}

#[test]
fn a_setting_that_had_no_effect_gains_none() {
    assert_eq!(settings("btl_verbs_mtu = 3\nbtl_openib_mtu = 5\n"), ["btl_verbs_mtu = 3"]);
    assert_eq!(settings("btl_openib_mtu = 3\nbtl_openib_ib_mtu = 5\n"), ["btl_verbs_mtu = 3"]);
    let rivals = "btl_verbs_if_include = a\nbtl_openib_if_exclude = b\n";
    assert_eq!(settings(rivals), ["btl_verbs_if_include = a"]);
}

#[test]
fn an_empty_rival_overrules_nothing() {
    let rivals = "btl_verbs_if_exclude =\nbtl_openib_if_include = a\n";
    assert_eq!(settings(rivals), ["btl_verbs_if_exclude =", "btl_verbs_if_include = a"]);
}

#[test]
fn a_value_with_spaces_becomes_one_word_for_a_tune_file() {
    let old = "--mca btl_openib_if_include 'a b' --mca btl_openib_receive_queues 'P, 128 : S, 64k'";
    let new = ["--mca btl_verbs_if_include a,b", "--mca btl_verbs_receive_queues P,128:S,64k"];
    assert_eq!(settings(old), new);
    assert_eq!(settings("btl_openib_flags = send put get"), ["btl_verbs_flags = send,put,get"]);
}

#[test]
fn a_file_that_would_leave_the_plugin_unused_is_pointed_out() {
    for (old, remark) in [
        ("btl = ^tcp\nbtl_openib_mtu = 5", "old.conf:2: on Open MPI 4.1, openib may still run"),
        ("btl_openib_mtu = 5", "old.conf:1: on Open MPI 4.1, openib may still run"),
        ("btl = openib,self\npml = ucx", "old.conf:2: this leaves out ob1"),
    ] {
        assert!(migrate(old).stderr.contains(remark), "{old}: {}", migrate(old).stderr);
    }
    assert_eq!(migrate("pml = ob1\nbtl = self,openib\nbtl_openib_mtu = 5").stderr, "");
}

#[test]
fn every_bad_line_is_named_and_fails_the_run() {
    let outcome = migrate("btl_openib_ib_timeout = 99\nbtl_openib_mtu 4\nbtl_openib_mtu = 9000\n");
    assert_eq!(outcome.status, Some(1));
    for cause in [
        "btl_openib_ib_timeout = \"99\" (old.conf:1) must be a whole number from 0 to 31",
        "\"btl_openib_mtu 4\" (old.conf:2) must be `name = value`",
        "btl_openib_mtu = \"9000\" (old.conf:3) must be",
    ] {
        assert!(outcome.stderr.contains(cause), "{}", outcome.stderr);
    }
}

#[test]
fn settings_that_clash_fail_the_run() {
    let outcome = migrate("btl_openib_receive_queues = S,4096,64\nbtl_openib_eager_limit = 64k\n");
    assert_eq!(outcome.status, Some(1));
    assert!(outcome.stderr.contains("must be at most 4096"), "{}", outcome.stderr);
}

#[test]
fn a_file_in_utf_16_is_refused_as_such() {
    let outcome = migrate(OLD.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    assert_eq!((outcome.status, outcome.stdout.as_str()), (Some(1), ""));
    assert!(outcome.stderr.contains("old.conf: it is not text in UTF-8"), "{}", outcome.stderr);
}

#[test]
fn a_missing_file_is_named() {
    let outcome = run(btl_verbs().args(["migrate", "absent.conf"]));
    assert_eq!(outcome.status, Some(1));
    assert!(outcome.stderr.contains("cannot read absent.conf: No such file"), "{}", outcome.stderr);
}
