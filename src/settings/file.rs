//! Reads Open MPI's parameter files: `name = value` lines, and the `--mca name value` and
//! `-x NAME=value` lines of `--tune` files.

use std::path::Path;
use std::{fs, io};

use super::value;

/// What Open MPI puts before a parameter's name to make its environment variable.
pub const ENVIRONMENT_PREFIX: &str = "OMPI_MCA_";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    /// Counted from 1.
    pub number: usize,
    pub style: Style,
    pub item: Item,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// `name = value`
    Assignment,
    /// `mpirun`'s options.
    Options,
    /// A job script's `export OMPI_MCA_name=value`, which means nothing to Open MPI in a file.
    Shell,
}

impl Style {
    fn of(text: &str) -> Self {
        match text.starts_with('-') {
            true => Self::Options,
            false if variable_name(text).is_some() => Self::Shell,
            false => Self::Assignment,
        }
    }
}

/// A line holds one item, or several if it is made of options or ends in a comment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    Blank,
    /// The text after the comment's mark.
    Comment(String),
    Parameter {
        name: String,
        value: String,
    },
    /// The argument of a `-x` that sets no parameter.
    Export(String),
    Unreadable(String),
}

/// Reads a file as UTF-8. Other bytes, such as a comment in Latin-1, are replaced.
pub fn read(path: &Path) -> io::Result<Vec<Line>> {
    let bytes = fs::read(path)?;
    if bytes.contains(&0) {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it is not text in UTF-8"));
    }
    Ok(parse(&String::from_utf8_lossy(&bytes)))
}

/// The parameters that a file sets. An unreadable file sets none.
pub fn names_in_file(path: &Path) -> Vec<String> {
    let name = |line: Line| match line.item {
        Item::Parameter { name, .. } => Some(name),
        _ => None,
    };
    read(path).unwrap_or_default().into_iter().filter_map(name).collect()
}

pub fn parse(text: &str) -> Vec<Line> {
    let mut in_block_comment = false;
    let mut lines = Vec::new();
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    for (text, number) in text.lines().zip(1..) {
        let items = line_items(text.trim(), &mut in_block_comment);
        let style = Style::of(text.trim());
        lines.extend(items.into_iter().map(|item| Line { number, style, item }));
    }
    lines
}

fn line_items(mut text: &str, in_block_comment: &mut bool) -> Vec<Item> {
    let mut items = Vec::new();
    if text.is_empty() {
        return vec![Item::Blank];
    }
    while *in_block_comment || text.starts_with("/*") {
        let inside = text.strip_prefix("/*").unwrap_or(text);
        let closed = inside.split_once("*/");
        let (comment, rest) = closed.unwrap_or((inside, ""));
        items.push(Item::Comment(comment.trim_end().into()));
        *in_block_comment = closed.is_none();
        if *in_block_comment {
            return items;
        }
        text = rest.trim_start();
    }
    if let Some(comment) = text.strip_prefix("//") {
        items.push(Item::Comment(comment.into()));
        return items;
    }
    let (code, comment) = split_comment(text);
    items.extend(comment.map(|comment| Item::Comment(comment.into())));
    let found = match code.chars().next() {
        None => Some(Vec::new()),
        Some('-') => options(code),
        Some(_) => assignment(code).map(|item| vec![item]),
    };
    items.extend(found.unwrap_or_else(|| vec![Item::Unreadable(code.into())]));
    items
}

/// A `#` starts a comment only at the start of a word: inside one it belongs to the value.
fn split_comment(text: &str) -> (&str, Option<&str>) {
    let mut marks = text.match_indices('#').map(|(at, _)| (&text[..at], &text[at + 1..]));
    let starts_comment = |code: &str| {
        let in_quotes = code.matches('"').count() % 2 == 1;
        !in_quotes && code.chars().next_back().is_none_or(char::is_whitespace)
    };
    marks
        .find(|(code, _)| starts_comment(code))
        .map_or((text, None), |(code, comment)| (code.trim_end(), Some(comment)))
}

/// `name = value`, or the shell's `export OMPI_MCA_name=value`.
fn assignment(text: &str) -> Option<Item> {
    let (name, value) = text.split_once('=')?;
    parameter(variable_name(name).unwrap_or(name).trim(), value)
}

/// What follows `OMPI_MCA_` or `export OMPI_MCA_`.
fn variable_name(text: &str) -> Option<&str> {
    text.strip_prefix("export ").unwrap_or(text).trim_start().strip_prefix(ENVIRONMENT_PREFIX)
}

fn parameter(name: &str, value: &str) -> Option<Item> {
    let in_name = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    (!name.is_empty() && name.chars().all(in_name))
        .then(|| Item::Parameter { name: name.into(), value: value::unquoted(value).into() })
}

fn options(mut text: &str) -> Option<Vec<Item>> {
    let mut items = Vec::new();
    while let Some(option) = next_word(&mut text) {
        let argument = next_word(&mut text)?;
        items.push(match option {
            "-mca" | "--mca" => parameter(argument, next_word(&mut text)?)?,
            "-x" | "--x" if argument.starts_with(ENVIRONMENT_PREFIX) && argument.contains('=') => {
                assignment(argument)?
            }
            "-x" | "--x" => Item::Export(argument.into()),
            _ => return None,
        });
    }
    Some(items)
}

/// Takes the text up to the next space outside quotes.
fn next_word<'a>(text: &mut &'a str) -> Option<&'a str> {
    let start = text.trim_start();
    let mut open_quote = None;
    let end = start.find(|c: char| {
        match open_quote {
            None if c == '"' || c == '\'' => open_quote = Some(c),
            Some(quote) if quote == c => open_quote = None,
            _ => {}
        }
        open_quote.is_none() && c.is_whitespace()
    });
    let (word, rest) = start.split_at(end.unwrap_or(start.len()));
    *text = rest;
    Some(word).filter(|word| !word.is_empty())
}
