//! The doctor's findings, as text for people and as JSON for scripts.

use std::fmt::{self, Display};

use serde_json::{Value, json};

use super::estimate::Estimate;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Ok,
    /// A port that a job would do without.
    Unused,
    Warning,
    /// A job would not run over RDMA.
    Problem,
}

impl Status {
    fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Unused => "unused",
            Self::Warning => "warning",
            Self::Problem => "problem",
        }
    }
}

struct Finding {
    status: Status,
    topic: String,
    text: String,
    remedy: Option<String>,
}

impl Finding {
    fn json(&self) -> Value {
        let Self { status, topic, text, remedy } = self;
        json!({ "status": status.word(), "topic": topic, "text": text, "remedy": remedy })
    }
}

#[derive(Default)]
pub struct Report {
    findings: Vec<Finding>,
    /// For scripts: each is also a finding.
    pub quirks: Vec<Value>,
    pub estimate: Option<Estimate>,
    pub mpirun: Option<String>,
}

impl Report {
    fn add(&mut self, status: Status, topic: &str, text: impl Display, remedy: Option<&str>) {
        let (topic, text, remedy) = (topic.into(), text.to_string(), remedy.map(Into::into));
        self.findings.push(Finding { status, topic, text, remedy });
    }

    pub fn ok(&mut self, topic: &str, text: impl Display) {
        self.add(Status::Ok, topic, text, None);
    }

    pub fn unused(&mut self, topic: &str, text: impl Display, remedy: &str) {
        self.add(Status::Unused, topic, text, Some(remedy));
    }

    pub fn warning(&mut self, topic: &str, text: impl Display, remedy: &str) {
        self.add(Status::Warning, topic, text, Some(remedy));
    }

    pub fn problem(&mut self, topic: &str, text: impl Display, remedy: &str) {
        self.add(Status::Problem, topic, text, Some(remedy));
    }

    pub fn is_ready(&self) -> bool {
        self.findings.iter().all(|finding| finding.status != Status::Problem)
    }

    pub fn json(&self) -> String {
        let report = json!({
            "ready": self.is_ready(),
            "findings": self.findings.iter().map(Finding::json).collect::<Vec<_>>(),
            "quirks": self.quirks,
            "estimate": self.estimate.as_ref().map(Estimate::json),
            "mpirun": self.mpirun,
        });
        format!("{report:#}\n")
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.findings.iter().map(|finding| finding.topic.len()).max().unwrap_or(0);
        for Finding { status, topic, text, remedy } in &self.findings {
            writeln!(f, "{:8} {topic:width$}  {text}", status.word())?;
            if let Some(remedy) = remedy {
                writeln!(f, "{:8} {:width$}  {remedy}", "", "")?;
            }
        }
        if let Some(estimate) = &self.estimate {
            write!(f, "\n{estimate}")?;
        }
        match &self.mpirun {
            Some(line) => writeln!(f, "\nRDMA would work. Run:\n  {line}"),
            None => writeln!(f, "\nRDMA would not work."),
        }
    }
}

pub fn size(bytes: usize) -> String {
    match bytes {
        ..0x10_0000 => format!("{} KiB", bytes.div_ceil(1 << 10)),
        0x10_0000..0x4000_0000 => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
        _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}
