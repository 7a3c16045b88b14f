//! Reads what Open MPI prints of its variables, in `ompi_info --parsable` and to a component alike.

use std::fs;

use super::Given;

/// The origin of a value that is from no file.
pub const NO_FILE: &str = "command line or environment";

/// One field of a variable, such as its `value`, which may have several lines.
pub fn field<'a>(dump: &'a str, name: &str, field: &str) -> Option<&'a str> {
    let rest = dump.split_once(&format!(":param:{name}:{field}:"))?.1;
    let text = rest.split("\nmca:").next()?;
    // Open MPI quotes a value that holds a colon. Any other quotes are part of the value.
    let quoted = text.strip_prefix('"').and_then(|text| text.strip_suffix('"'));
    Some(quoted.filter(|text| text.contains(':')).unwrap_or(text))
}

/// A variable's value and origin, unless it has its default.
pub fn given(dump: &str, name: &str) -> Option<Given> {
    let source = field(dump, name, "source").filter(|&source| source != "default")?;
    let place = source.strip_prefix("file (").and_then(|place| place.strip_suffix(')'));
    let origin = place.map_or(NO_FILE, |place| checked(place, name)).into();
    Some(Given { value: field(dump, name, "value")?.into(), origin })
}

/// `FILE:LINE`, or the file alone: for a line in the form `--mca name value`, Open MPI repeats the
/// number of some earlier one.
fn checked<'a>(place: &'a str, name: &str) -> &'a str {
    let Some((file, number)) = place.rsplit_once(':') else { return place };
    let bytes = fs::read(file).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let is_there =
        |(line, index): (&str, usize)| line.contains(name) && number.parse() == Ok(index);
    if text.lines().zip(1..).any(is_there) { place } else { file }
}
