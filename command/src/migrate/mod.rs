//! `btl-verbs migrate`: a text with openib's names replaced by the plug-in's, and every other byte kept.
//!
//! An openib name that is left still works, or has no effect either way. Standard error says which.

mod scan;

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mca_btl_verbs::settings::{self, Given, OPENIB_PREFIX, PREFIX, includes};

use scan::{Mention, Text};

/// Returns whether every line was converted, to values that a job would accept.
pub fn run(file: Option<&Path>) -> Result<bool> {
    let source = file
        .map_or("standard input".into(), |it| it.display().to_string().escape_debug().to_string());
    let mut bytes = Vec::new();
    let read = match file {
        Some(file) => fs::read(file).map(|all| bytes = all),
        None => io::stdin().read_to_end(&mut bytes).map(drop),
    };
    read.with_context(|| format!("cannot read {source}"))?;
    ensure!(!bytes.contains(&0), "cannot read {source}: it is not text in UTF-8");

    let text = Text::new(&bytes);
    let mentions = text.mentions();
    let (edits, is_sound) = (Vec::new(), true);
    let mut migration = Migration { source, bytes: &bytes, text, edits, is_sound };
    let given = migration.given(&mentions);
    // A script may hold several jobs, but a parameter file's settings apply together.
    let is_parameter_file = mentions.iter().all(|it| it.starts_line);
    for mention in mentions.iter().filter(|it| it.name != "btl") {
        migration.rename(mention, &given, is_parameter_file);
    }
    migration.replace_in_lists(&mentions);
    if migration.is_sound && is_parameter_file {
        migration.check_as_one(&given, mentions.first());
    }
    crate::print(migration.edited())?;
    Ok(migration.is_sound)
}

struct Migration<'a> {
    source: String,
    bytes: &'a [u8],
    text: Text<'a>,
    edits: Vec<(Range<usize>, String)>,
    is_sound: bool,
}

impl Migration<'_> {
    fn place(&self, offset: usize) -> String {
        format!("{}:{}", self.source, self.text.line_of(offset))
    }

    fn value_of(&self, mention: &Mention) -> Option<Given> {
        let value = String::from_utf8_lossy(&self.bytes[mention.value.clone()?]).into();
        Some(Given { value, origin: self.place(mention.range.start) })
    }

    fn given(&self, mentions: &[Mention]) -> BTreeMap<String, Given> {
        mentions.iter().filter_map(|it| Some((it.name.clone(), self.value_of(it)?))).collect()
    }

    fn rename(&mut self, mention: &Mention, given: &BTreeMap<String, Given>, is_one_job: bool) {
        let Mention { name, range, .. } = mention;
        if mention.is_in_path {
            return self.remark(range.start, &format!("{name} is left, as part of a file's name"));
        }
        if name.ends_with('_') || b"${%*".contains(self.bytes.get(range.end).unwrap_or(&b' ')) {
            return self
                .fail(range.start, &format!("the rest of the name {name} is not known here"));
        }
        if mention.starts_line && mention.value.is_none() {
            self.fail(range.start, &format!("{name} must be followed by `= value`"));
        }
        if let Some(reason) = settings::why_ignored(name) {
            return self.remark(range.start, &format!("{name} has no effect: {reason}"));
        }
        if let Some(winner) = overruled_by(name, given) {
            let text = match is_one_job {
                true => format!("{name} has no effect: {winner} takes precedence"),
                false => format!("{name} is left: in a job that has {winner}, it has no effect"),
            };
            return self.remark(range.start, &text);
        }
        let Some(parameter) = settings::parameter_named(name) else { return };
        self.edits.push((range.clone(), format!("{PREFIX}{}", parameter.name)));
        let value = self.value_of(mention).filter(is_literal);
        self.check(|wanted| value.clone().filter(|_| wanted == name));
    }

    fn check(&mut self, lookup: impl FnMut(&str) -> Option<Given>) {
        match settings::resolve(lookup) {
            Ok(settings) => settings.warnings.iter().for_each(|warning| eprintln!("{warning}")),
            Err(error) => {
                eprintln!("btl-verbs: error: {error}");
                self.is_sound = false;
            }
        }
    }

    fn check_as_one(&mut self, given: &BTreeMap<String, Given>, first: Option<&Mention>) {
        let lookup = |name: &str| given.get(name).cloned().filter(is_literal);
        if settings::resolve(lookup).is_err() {
            self.check(lookup);
        }
        if let Some(first) = first.filter(|_| self.bytes.contains(&b'\r')) {
            self.remark(first.range.start, "Open MPI needs Unix line ends, which this file lacks");
        }
    }

    fn replace_in_lists(&mut self, mentions: &[Mention]) {
        let lists: Vec<_> = mentions
            .iter()
            .filter(|it| it.name == "btl")
            .filter_map(|it| it.value.clone())
            .collect();
        for word in self.text.openibs().collect::<Vec<_>>() {
            let Some(list) = lists.iter().find(|list| list.contains(&word.start)) else {
                self.fail(
                    word.start,
                    "cannot tell what openib means here. In a list of BTLs, write verbs",
                );
                continue;
            };
            let list =
                String::from_utf8_lossy(&self.bytes[list.clone()]).replace(['"', '\'', ' '], "");
            if !list.contains('^') {
                self.edits.push((word, "verbs".into()));
            } else if !includes(list.trim_start_matches('^'), "verbs") {
                self.remark(
                    word.start,
                    "this list excludes openib but not verbs, which jobs may now use",
                );
            }
        }
    }

    fn edited(&mut self) -> Vec<u8> {
        self.edits.sort_unstable_by_key(|(range, _)| range.start);
        let (mut edited, mut done) = (Vec::new(), 0);
        for (range, new) in &self.edits {
            edited.extend([&self.bytes[done..range.start], new.as_bytes()].concat());
            done = range.end;
        }
        [&edited, &self.bytes[done..]].concat()
    }

    fn remark(&self, offset: usize, text: &str) {
        eprintln!("{}: {text}", self.place(offset));
    }

    fn fail(&mut self, offset: usize, text: &str) {
        eprintln!("btl-verbs: error: {}: {text}", self.place(offset));
        self.is_sound = false;
    }
}

/// What a shell, a template or a program fills in cannot be checked.
fn is_literal(given: &Given) -> bool {
    !given.value.contains(['$', '`', '{', '%', '(', '[', '\\'])
}

/// Renaming an openib setting that had no effect must not give it one.
fn overruled_by(name: &str, given: &BTreeMap<String, Given>) -> Option<String> {
    let parameter = settings::parameter_named(name).filter(|_| name.starts_with(OPENIB_PREFIX))?;
    let mut stronger = parameter.full_names().take_while(|other| other != name);
    let rival = parameter.rival().map(|rival| format!("{PREFIX}{rival}"));
    let is_in_force = |name: &String| given.get(name).is_some_and(|it| !it.asks_for_default());
    stronger.find(|name| given.contains_key(name)).or(rival.filter(is_in_force))
}
