//! Parameter files, as editors save them.

use std::path::Path;

use mca_btl_verbs::settings::file::{Item, Line, parse};
use mca_btl_verbs::settings::names_in_file;

fn parameters(text: &str) -> Vec<String> {
    let show = |line: Line| match line.item {
        Item::Parameter { name, value } => Some(format!("{}:{name}={value}", line.number)),
        Item::Unreadable(text) => Some(format!("{}:?{text}", line.number)),
        _ => None,
    };
    parse(text).into_iter().filter_map(show).collect()
}

#[test]
fn line_endings_marks_quotes_and_padding_leave_values_alone() {
    let text = "\u{feff}a = 1\r\n\r\n\tb=\"x, y\"  \r\nc = '2' # two\r\nd =\r\ne = p#q";
    assert_eq!(parameters(text), ["1:a=1", "3:b=x, y", "4:c=2", "5:d=", "6:e=p#q"]);
}

#[test]
fn all_three_kinds_of_comment_hide_settings() {
    let text = "# a = 1\n// b = 2\n/* c = 3\nd = 4\n*/ e = 5\n/* f */ /* g */\nh = 6";
    assert_eq!(parameters(text), ["5:e=5", "7:h=6"]);
}

#[test]
fn tune_options_and_exports_are_read() {
    let text = "--mca a 1 -mca b \"x, y\" -x PATH\n-x OMPI_MCA_c=3\nexport OMPI_MCA_d='4'";
    assert_eq!(parameters(text), ["1:a=1", "1:b=x, y", "2:c=3", "3:d=4"]);
    assert_eq!(parse(text)[2].item, Item::Export("PATH".into()));
}

#[test]
fn a_line_that_is_no_setting_is_kept_as_unreadable() {
    let text = "a 1\n--mca b\nmpirun -x c=1\n= 2\nexport PATH=/opt";
    assert_eq!(
        parameters(text),
        ["1:?a 1", "2:?--mca b", "3:?mpirun -x c=1", "4:?= 2", "5:?export PATH=/opt"]
    );
}

#[test]
fn a_missing_file_names_nothing() {
    assert_eq!(names_in_file(Path::new("/nonexistent/mca-params.conf")), [""; 0]);
}
