//! A `--tune` file as Open MPI 5's `mpirun` reads it, which is far more strictly than 4.1's.

use mca_btl_verbs::settings::file::{self, ENVIRONMENT_PREFIX, Item};

/// What `mpirun` makes of one line.
#[derive(Debug, PartialEq, Eq)]
pub enum Reading<'a> {
    Refused,
    Accepted {
        parameters: Vec<(&'a str, &'a str)>,
        /// Whether those are the ones that a person would see there.
        is_as_meant: bool,
    },
}

/// `line` includes its line feed: `mpirun` drops the last character, whatever it is.
pub fn read_line(line: &str) -> Reading<'_> {
    let mut characters = line.chars();
    characters.next_back();
    let Some(parameters) = parameters(characters.as_str()) else { return Reading::Refused };
    let meant = file::parse(line);
    let meant = meant.iter().filter_map(|line| match &line.item {
        Item::Parameter { name, value } => Some((name.as_str(), value.as_str())),
        _ => None,
    });
    let is_as_meant = meant.eq(parameters.iter().copied());
    Reading::Accepted { parameters, is_as_meant }
}

fn parameters(text: &str) -> Option<Vec<(&str, &str)>> {
    let mut words = text.split(' ');
    let mut found = Vec::new();
    while let Some(word) = words.next().filter(|word| !word.is_empty() && !word.starts_with('#')) {
        let mut argument = || Some(words.next()?.trim_matches('"'));
        match word {
            "--mca" => found.push((argument()?, argument()?)),
            "-x" => {
                let assignment = argument()?.strip_prefix(ENVIRONMENT_PREFIX);
                found.extend(assignment.and_then(|it| it.split_once('=')));
            }
            _ => found.push(word.trim_start_matches(ENVIRONMENT_PREFIX).split_once('=')?),
        }
    }
    Some(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_forms_of_open_mpi_5_are_accepted() {
        for line in ["--mca a 1\n", "a=1\n", "OMPI_MCA_a=1 # b\n", "-x PATH -x OMPI_MCA_a=1\n"] {
            let expected = Reading::Accepted { parameters: vec![("a", "1")], is_as_meant: true };
            assert_eq!(read_line(line), expected, "{line:?}");
        }
        for line in ["-mca a 1\n", "a = 1\n", "--mca\ta\t1\n", "// a\n", "export A=1\n", "\r\n"] {
            assert_eq!(read_line(line), Reading::Refused, "{line:?}");
        }
    }

    #[test]
    fn a_line_that_is_skipped_or_cut_is_not_as_meant() {
        for line in [" --mca a 1\n", "--mca a 1  --mca b 2\n", "--mca a 12", "--mca a 1\r\n"] {
            let reading = read_line(line);
            assert!(matches!(reading, Reading::Accepted { is_as_meant: false, .. }), "{line:?}");
        }
    }
}
