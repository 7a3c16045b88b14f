//! `btl-verbs migrate`: an MCA file for openib, rewritten for this plug-in.
//!
//! The new file goes to standard output. What was dropped or changed goes to standard error, and
//! stays in the file as a comment.

use std::path::Path;

use anyhow::{Context, Result};
use mca_btl_verbs::settings::file::{self, Item, Line, Style};
use mca_btl_verbs::settings::{self, OPENIB_PREFIX, PREFIX};

use crate::open_mpi::allows;
use crate::sources::Sources;

/// Returns whether a job would accept the new file.
pub fn run(path: &Path) -> Result<bool> {
    let lines = file::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut migration = Migration::new(path, &lines);
    for line in &lines {
        migration.translate(line);
    }
    migration.warn_of_bypass(&lines);
    // Each value may be good and two of them still clash.
    if let (true, Err(error)) = (migration.sound, migration.before.resolve()) {
        migration.fail(&error.to_string());
    }
    crate::print(&migration.after)?;
    Ok(migration.sound)
}

struct Migration<'a> {
    path: &'a Path,
    before: Sources,
    after: String,
    sound: bool,
}

impl<'a> Migration<'a> {
    fn new(path: &'a Path, lines: &[Line]) -> Self {
        let mut this = Self { path, before: Sources::default(), after: String::new(), sound: true };
        for line in lines {
            if let Item::Parameter { name, value } = &line.item {
                this.before.set(name, value, this.place(line));
            }
        }
        this
    }

    fn translate(&mut self, line: &Line) {
        match &line.item {
            Item::Blank => self.after.push('\n'),
            Item::Comment(text) => self.after += &format!("#{text}\n"),
            Item::Export(argument) => self.after += &format!("-x {argument}\n"),
            Item::Parameter { name, value } if name == "btl" => self.btl_list(line, value),
            Item::Parameter { name, value } => self.parameter(line, name, value),
            Item::Unreadable(text) => {
                self.after += &format!("# not understood: {text}\n");
                let place = self.place(line);
                self.fail(&format!(
                    "{text:?} ({place}) must be `name = value` or `--mca name value`"
                ));
            }
        }
    }

    fn parameter(&mut self, line: &Line, name: &str, value: &str) {
        if let Some(reason) = settings::why_ignored(name).or_else(|| self.why_overruled(name)) {
            return self.remark(line, &format!("dropped {name} = {value}: {reason}"));
        }
        let Some(parameter) = settings::parameter_named(name) else {
            return self.write(line, name, value);
        };
        let mut alone = Sources::default();
        alone.set(name, value, self.place(line));
        match alone.resolve() {
            Ok(settings) => settings.warnings.iter().for_each(|text| self.remark(line, text)),
            Err(error) => self.fail(&error.to_string()),
        }
        // A value in a --tune file must be one word.
        let is_list = parameter.rival().is_some() || parameter.name == "flags";
        let words = value.split(|c: char| c.is_whitespace() || (is_list && c == ','));
        let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        let value = words.join(if is_list { "," } else { "" });
        self.write(line, &format!("{PREFIX}{}", parameter.name), &value);
    }

    /// Says so if the new settings could go unused, as the file stands.
    fn warn_of_bypass(&self, lines: &[Line]) {
        let is_renamed = |line: &&Line| matches!(&line.item, Item::Parameter { name, .. } if name.starts_with(OPENIB_PREFIX));
        let list = |name| self.before.get(name).map_or("", |given| given.value.as_str());
        let (btl, pml) = (list("btl"), list("pml"));
        let is_btl_replaced = !btl.is_empty() && !btl.starts_with('^');
        let (keeps_openib, lacks_ob1) =
            (!is_btl_replaced && allows(btl, "openib"), !allows(pml, "ob1"));
        if let Some(line) = lines.iter().find(is_renamed).filter(|_| keeps_openib) {
            let text = "on Open MPI 4.1, openib may still run, now without these settings. \
                        Add it to the exclusions in `btl`, as in `^openib`";
            eprintln!("{}: {text}", self.place(line));
        }
        let sets_pml =
            |line: &&Line| matches!(&line.item, Item::Parameter { name, .. } if name == "pml");
        if let Some(line) = lines.iter().rfind(sets_pml).filter(|_| lacks_ob1) {
            eprintln!(
                "{}: this leaves out ob1, the only PML that sends over a BTL",
                self.place(line)
            );
        }
    }

    /// Renaming an openib setting that had no effect must not give it one.
    fn why_overruled(&self, name: &str) -> Option<String> {
        let parameter =
            settings::parameter_named(name).filter(|_| name.starts_with(OPENIB_PREFIX))?;
        let mut stronger = parameter.full_names().take_while(|other| other != name);
        let rival = parameter.rival().map(|rival| format!("{PREFIX}{rival}"));
        let is_in_force =
            |name: &String| self.before.get(name).is_some_and(|it| !it.asks_for_default());
        let is_set = |name: &String| self.before.get(name).is_some();
        let winner = stronger.find(is_set).or(rival.filter(is_in_force))?;
        Some(format!("{winner} takes precedence"))
    }

    fn btl_list(&mut self, line: &Line, value: &str) {
        let mut names: Vec<_> = value.trim_start_matches('^').split(',').map(str::trim).collect();
        if !names.contains(&"openib") {
            return self.write(line, "btl", value);
        }
        if value.starts_with('^') {
            self.remark(line, "this list excludes openib but not verbs, which jobs may now use");
            return self.write(line, "btl", &format!("^{}", names.join(",")));
        }
        if names.contains(&"sm") {
            self.remark(line, "sm became vader, which Open MPI 4.1 and 5.0 both accept");
        }
        if !names.contains(&"self") {
            self.remark(line, "added self, without which a rank cannot send to itself");
            names.push("self");
        }
        let mut renamed = Vec::new();
        for name in names {
            let name = match name {
                "openib" => "verbs",
                "sm" => "vader",
                other => other,
            };
            if !name.is_empty() && !renamed.contains(&name) {
                renamed.push(name);
            }
        }
        self.write(line, "btl", &renamed.join(","));
        if self.before.get("pml").is_none() {
            self.remark(line, "added pml = ob1, the only PML that sends over a BTL");
            self.write(line, "pml", "ob1");
            self.before.set("pml", "ob1", self.place(line));
        }
    }

    /// Keeps the line's own style, where that can hold the value without quotes.
    fn write(&mut self, line: &Line, name: &str, value: &str) {
        let one_word = !value.is_empty() && !value.contains(char::is_whitespace);
        let text = if line.style == Style::Options && one_word {
            format!("--mca {name} {value}")
        } else {
            format!("{name} = {value}")
        };
        self.after += text.trim_end();
        self.after.push('\n');
    }

    fn remark(&mut self, line: &Line, text: &str) {
        eprintln!("{}: {text}", self.place(line));
        self.after += &format!("# {text}\n");
    }

    fn fail(&mut self, text: &str) {
        eprintln!("btl-verbs: error: {text}");
        self.sound = false;
    }

    fn place(&self, line: &Line) -> String {
        format!("{}:{}", self.path.display().to_string().escape_debug(), line.number)
    }
}
