//! `btl-verbs migrate`.

use std::fs::{self, File};

use crate::{Outcome, btl_verbs, run};

const OLD: &str = include_str!("files/openib.conf");
const NEW: &str = include_str!("files/verbs.conf");

fn migrate(contents: impl AsRef<[u8]>) -> Outcome {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("old"), contents).unwrap();
    run(btl_verbs().args(["migrate", "old"]).current_dir(&directory))
}

#[track_caller]
fn converted(contents: &str) -> String {
    let outcome = migrate(contents);
    assert_eq!(outcome.status, Some(0), "{contents}: {}", outcome.stderr);
    outcome.stdout
}

#[test]
fn a_site_file_is_translated_and_each_setting_with_no_effect_is_named() {
    let outcome = migrate(OLD);
    assert_eq!((outcome.status, outcome.stdout.as_str()), (Some(0), NEW));
    let places: Vec<_> =
        outcome.stderr.lines().map(|line| line.split_once(": ").unwrap().0).collect();
    assert_eq!(places, ["old:3", "old:6", "old:11"]);
    assert_eq!(converted(NEW), NEW);
}

#[test]
fn how_an_editor_saved_the_file_is_kept() {
    let editors: [fn(&str) -> String; 7] = [
        |text| text.replace('\n', "\r\n"),
        |text| text.replace('\n', "\r"),
        |text| format!("\u{feff}{text}"),
        |text| format!("\u{feff}{}", text.split_once('\n').unwrap().1),
        |text| text.trim_end().replace(" = ", "="),
        |text| text.replace(" = ", "\t=\t").replace('\n', " \n"),
        |text| text.replace("= 4", "= \"4\" # jumbo"),
    ];
    for save in editors {
        assert_eq!(converted(&save(OLD)), save(NEW));
    }
    assert!(migrate(OLD.replace('\n', "\r\n")).stderr.contains("Unix line ends"));
}

#[test]
fn scripts_and_module_files_change_in_their_names_alone() {
    for old in [
        "export OMPI_MCA_btl=openib,self OMPI_MCA_btl_openib_ib_timeout=22\n",
        "export OMPI_MCA_btl_openib_if_include=$HCA OMPI_MCA_btl_openib_ib_timeout=\"${T:-22}\"\n",
        "mpirun -np $N --mca btl self,vader,openib -mca btl_openib_if_include 'a, b' ./app >log; echo $?\n",
        "mpirun --mca btl \\\n    self,openib \\\n    --mca btl_openib_ib_timeout \\\n  20 ./app\n",
        "mpirun -x OMPI_MCA_btl=\"self,openib\" -x OMPI_MCA_btl_openib_gid_index ./app\n",
        "#SBATCH --export=ALL,OMPI_MCA_btl_openib_gid_index=3,OMPI_MCA_btl=openib\n",
        "#%Module\nsetenv OMPI_MCA_btl \"self,openib\"\nsetenv OMPI_MCA_btl_openib_gid_index 3\n",
        "setenv(\"OMPI_MCA_btl\", \"self,openib\")\nsetenv(\"OMPI_MCA_btl_openib_gid_index\", index)\n",
        "os.environ['OMPI_MCA_btl'] = 'openib,self'\nrun([\"--mca\", \"btl\", \"openib\"])\n",
        "unset OMPI_MCA_btl_openib_if_include OMPI_MCA_btl_openib_ib_timeout\n",
        "mpirun --mca btl_openib_if_include a ./one\nmpirun --mca btl_openib_if_exclude b ./two\n",
        "OMPI_MCA_btl_openib_ib_timeout=22 mpirun ./app\n",
        "case $1 in\n/*) mpirun --mca btl self,openib a;;\n*/) ;;\nesac\n",
        "#MSUB -v OMPI_MCA_btl=openib,self\n#$-v OMPI_MCA_btl=openib\n",
        "#SBATCH --export=ALL,OMPI_MCA_btl_openib_ib_timeout=22,FOO\n",
        "echo ${OMPI_MCA_btl_openib_ib_timeout:-20}\n",
        "{\"OMPI_MCA_btl_openib_ib_timeout\": 22, \"X\": 1}\n",
        "mpirun --mca btl_openib_ib_timeout $btl_openib_ib_timeout ./app\n",
        "options=(--mca btl openib --mca\n    btl_openib_ib_timeout 22\n)\n",
    ] {
        assert_eq!(converted(old), old.replace("openib", "verbs"));
    }
}

#[test]
fn a_name_that_renaming_could_harm_is_left_and_its_line_is_named() {
    for old in [
        "source /opt/site/btl_openib_if_include.sh\n",
        "mpirun --mca btl_openib_if_exclude b ./one\nmpirun --mca btl_verbs_if_include a ./two\n",
    ] {
        let outcome = migrate(old);
        assert_eq!((outcome.status, outcome.stdout.as_str()), (Some(0), old));
        assert!(outcome.stderr.starts_with("old:1: ") && outcome.stderr.contains(" is left"));
    }
}

#[test]
fn comments_and_other_bytes_stay() {
    let old = b"/* btl_openib_mtu = 1\n*/\n// openib caf\xe9\n-- openib\nbtl_openib_ib_mtu = 5 # openib\n";
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("old"), old).unwrap();
    for arguments in [&["migrate"][..], &["migrate", "-"]] {
        let input = File::open(directory.path().join("old")).unwrap();
        let output = btl_verbs().args(arguments).stdin(input).output().unwrap();
        let new = b"/* btl_openib_mtu = 1\n*/\n// openib caf\xe9\n-- openib\nbtl_verbs_mtu = 5 # openib\n";
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), &new[..]));
    }
}

#[test]
fn a_list_that_excludes_openib_stays() {
    let outcome = migrate("btl = ^openib,uct\n");
    assert_eq!((outcome.status, outcome.stdout.as_str()), (Some(0), "btl = ^openib,uct\n"));
    assert!(outcome.stderr.contains("old:1: this list excludes openib but not verbs"));
    assert_eq!(migrate("btl = ^openib,verbs\n").stderr, "");
}

#[test]
fn a_setting_that_had_no_effect_gains_none() {
    for (old, new) in [
        ("btl_verbs_mtu = 3\nbtl_openib_mtu = 5\n", "btl_verbs_mtu = 3\nbtl_openib_mtu = 5\n"),
        (
            "btl_openib_mtu = 3\nbtl_openib_ib_mtu = 5\n",
            "btl_verbs_mtu = 3\nbtl_openib_ib_mtu = 5\n",
        ),
        (
            "btl_verbs_if_include = a\nbtl_openib_if_exclude = b",
            "btl_verbs_if_include = a\nbtl_openib_if_exclude = b",
        ),
        (
            "btl_verbs_if_exclude =\nbtl_openib_if_include = a",
            "btl_verbs_if_exclude =\nbtl_verbs_if_include = a",
        ),
    ] {
        assert_eq!(converted(old), new);
    }
}

#[test]
fn every_line_that_cannot_be_converted_is_named_and_fails_the_run() {
    let old = "btl_openib_ib_timeout = 99\nbtl_openib_mtu 4\nBTLS=self,openib\n\
               export OMPI_MCA_btl_openib_$name=1\nmpirun --mca btl_openib_ib_mtu 9000 ./app\n";
    let outcome = migrate(old);
    assert_eq!((outcome.status, outcome.stdout.lines().count()), (Some(1), 5));
    for cause in [
        "btl_openib_ib_timeout = \"99\" (old:1) must be a whole number from 0 to 31",
        "old:2: btl_openib_mtu must be followed by `= value`",
        "old:3: cannot tell what openib means here",
        "old:4: the rest of the name btl_openib_ is not known here",
        "btl_openib_ib_mtu = \"9000\" (old:5) must be",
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
    assert!(outcome.stderr.contains("old: it is not text in UTF-8"), "{}", outcome.stderr);
}

#[test]
fn a_missing_file_is_named() {
    let outcome = run(btl_verbs().args(["migrate", "absent.conf"]));
    assert_eq!(outcome.status, Some(1));
    assert!(outcome.stderr.contains("cannot read absent.conf: No such file"), "{}", outcome.stderr);
}
