//! Finds openib's names in a parameter file, a job script or a module file, whatever its language.

use std::ops::Range;
use std::sync::LazyLock;

use mca_btl_verbs::settings::ENVIRONMENT_PREFIX;
use regex::bytes::Regex;

fn regex(pattern: &str) -> Regex {
    Regex::new(&format!("(?m-u){pattern}")).expect("the pattern is sound")
}

/// A scheduler's directive looks like a comment, and a `#` within quotes or a word starts none.
static COMMENT: LazyLock<Regex> = LazyLock::new(|| {
    regex(concat!(
        r#"^#(?:[A-Z]+[ \t]+-|SBATCH|\$[ \t-])|"[^"\r\n]*"|'[^'\r\n]*'|"#,
        r"(?<comment>(?:^|[\r \t]|\xbf)#[^\r\n]*|^[ \t]*(?://|--[ \t])[^\r\n]*|^[ \t]*/\*[\s*](?s:.*?)\*/)",
    ))
});

/// A parameter of ours or openib's anywhere, and `btl` only where it is plainly the parameter.
static NAME: LazyLock<Regex> = LazyLock::new(|| {
    regex(concat!(
        r"(?:\b|OMPI_MCA_)(?<name>btl_(?:openib|verbs)_\w*)|",
        r#"(?:OMPI_MCA_|-g?(?:omca|mca)["']?,?(?:[ \t]|\\\r?\n)+["']?)(?<list>btl)\b|"#,
        r"(?:^|\r|\xbf)[ \t]*(?<line>btl)[ \t]*=",
    ))
});

/// What follows a name, as in `=x`, ` x`, `", "x"` and `"] = "x"`.
static VALUE: LazyLock<Regex> = LazyLock::new(|| {
    regex(concat!(
        r#"\A(?:["']\]?)?(?:[ \t]*[=:,][ \t]*|(?:[ \t]|\\\r?\n)+)"#,
        r#"(?<value>"[^"]*"|'[^']*'|[^\s;&|)"']*)"#,
    ))
});

/// Where a name is in quotes, a bare word after it is a program's variable.
static VARIABLE: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"\A["']\]?[ \t]*[=:,][ \t]*[A-Za-z_]"#));

/// In a parameter file the value is the rest of the line.
static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| regex(r"\A[ \t]*=[ \t]*(?<value>[^\r\n#]*)"));

/// A scheduler's `--export=A=1,B=2` has the commas that a list has, and so has JSON.
static NEXT_EXPORT: LazyLock<Regex> = LazyLock::new(|| regex(r",(?:\w+=|[A-Z_]+\b|\z)"));

static EXTENSION: LazyLock<Regex> = LazyLock::new(|| regex(r"\A\.[A-Za-z]"));

static OPENIB: LazyLock<Regex> = LazyLock::new(|| regex(r"\bopenib\b"));

/// A name, where it stands.
pub struct Mention {
    pub name: String,
    pub range: Range<usize>,
    pub value: Option<Range<usize>>,
    /// Whether it starts its line, as in a parameter file.
    pub starts_line: bool,
    pub is_in_path: bool,
}

pub struct Text<'a> {
    bytes: &'a [u8],
    comments: Vec<Range<usize>>,
    line_ends: Vec<usize>,
}

impl<'a> Text<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        let comments =
            COMMENT.captures_iter(bytes).filter_map(|it| Some(it.name("comment")?.range()));
        let line_ends = regex(r"\r\n|\r|\n").find_iter(bytes).map(|end| end.end()).collect();
        Self { bytes, comments: comments.collect(), line_ends }
    }

    /// Counted from 1.
    pub fn line_of(&self, offset: usize) -> usize {
        1 + self.line_ends.partition_point(|&end| end <= offset)
    }

    fn is_code(&self, offset: usize) -> bool {
        let next = self.comments.partition_point(|comment| comment.end <= offset);
        self.comments.get(next).is_none_or(|comment| offset < comment.start)
    }

    pub fn mentions(&self) -> Vec<Mention> {
        let names =
            NAME.captures_iter(self.bytes).filter_map(|it| it.iter().skip(1).flatten().next());
        names
            .filter(|name| self.is_code(name.start()))
            .map(|name| self.mention(name.range()))
            .collect()
    }

    fn mention(&self, range: Range<usize>) -> Mention {
        let before = self.bytes[..range.start].trim_ascii_end();
        let is_first = before.is_empty() || before == "\u{feff}".as_bytes();
        let follows_line = self.line_of(before.len().saturating_sub(1)) < self.line_of(range.start);
        let is_continued = before.ends_with(b"\\") || before.ends_with(b"-mca");
        let starts_line = is_first || (follows_line && !is_continued);
        let found =
            if starts_line { &ASSIGNMENT } else { &VALUE }.captures(&self.bytes[range.end..]);
        // After a variable and a space comes its value only in a module file.
        let command = self.bytes[..range.start].strip_suffix(ENVIRONMENT_PREFIX.as_bytes());
        let is_bare = command.is_some_and(|it| !it.trim_ascii_end().ends_with(b"setenv"))
            && self.bytes.get(range.end).is_some_and(u8::is_ascii_whitespace);
        let own_start = command.unwrap_or(&self.bytes[..range.start]);
        let is_read = own_start.ends_with(b"$") || own_start.ends_with(b"${");
        let has_none = is_bare || is_read || VARIABLE.is_match(&self.bytes[range.end..]);
        let value = found.filter(|_| !has_none).and_then(|it| it.name("value")).map(|it| {
            let start = range.end + it.start();
            let own = NEXT_EXPORT.split(it.as_bytes()).next().unwrap_or_default();
            start..start + own.trim_ascii_end().len()
        });
        let name = String::from_utf8_lossy(&self.bytes[range.clone()]).into();
        let is_in_path = own_start.ends_with(b"/") || EXTENSION.is_match(&self.bytes[range.end..]);
        Mention { name, range, value, starts_line, is_in_path }
    }

    /// Where the word stands alone, outside comments.
    pub fn openibs(&self) -> impl Iterator<Item = Range<usize>> {
        OPENIB
            .find_iter(self.bytes)
            .map(|word| word.range())
            .filter(|word| self.is_code(word.start))
    }
}
