//! What `ompi_info` says about the Open MPI on the path.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use mca_btl_verbs::settings::file::ENVIRONMENT_PREFIX;

pub struct OpenMpi {
    /// The output of `ompi_info --parsable`: lines of fields that colons join.
    report: String,
    /// Where it says why a component did not load.
    pub complaints: String,
}

impl OpenMpi {
    /// Asks with `parameters` set, on top of the environment's.
    pub fn query<'a>(parameters: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let variable = |(name, value)| (format!("{ENVIRONMENT_PREFIX}{name}"), value);
        let output = Command::new("ompi_info")
            .args(["--parsable", "--all", "--level", "9"])
            .envs(parameters.into_iter().map(variable))
            .output()
            .context("cannot run ompi_info")?;
        let [report, complaints] =
            [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
        let this = Self { report, complaints };
        let complaints = this.complaints.trim();
        ensure!(!this.version().is_empty(), "ompi_info failed ({}): {complaints}", output.status);
        Ok(this)
    }

    fn field(&self, key: &str) -> Option<&str> {
        let value = self.report.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
        value.map(|value| value.trim_matches('"'))
    }

    pub fn version(&self) -> &str {
        self.field("ompi:version:full").unwrap_or_default()
    }

    pub fn is_5_or_later(&self) -> bool {
        self.version().split('.').next().and_then(|major| major.parse().ok()) >= Some(5)
    }

    pub fn has_component(&self, framework: &str, component: &str) -> bool {
        self.field(&format!("mca:{framework}:{component}:version")).is_some()
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        let key = format!(":param:{name}:value:");
        let value = self.report.lines().find_map(|line| Some(line.split_once(&key)?.1))?;
        // It quotes a value that holds a colon. Any other quotes are part of the value.
        let quoted = value.strip_prefix('"').and_then(|value| value.strip_suffix('"'));
        Some(quoted.filter(|value| value.contains(':')).unwrap_or(value))
    }

    /// The user's and the site's parameter files. An earlier one takes precedence.
    pub fn parameter_files(&self) -> Vec<PathBuf> {
        let list = self.parameter("mca_base_param_files").unwrap_or_default();
        list.split(',').map(PathBuf::from).collect()
    }

    /// The site's file whose settings nothing can change.
    pub fn override_file(&self) -> Option<PathBuf> {
        self.parameter("mca_base_override_param_file").map(PathBuf::from)
    }

    /// The directories that a component path names, in order.
    pub fn component_directories(&self, path: &str) -> Vec<PathBuf> {
        let expand = |entry| match entry {
            "SYSTEM_DEFAULT" | "SYS_DEFAULT" => self.field("path:pkglibdir").map(PathBuf::from),
            "USER_DEFAULT" | "USR_DEFAULT" => Some(user_directory()?.join("components")),
            _ => Some(entry.into()),
        };
        path.split(':').filter_map(expand).collect()
    }
}

/// Whether a framework's list, such as `self,tcp` or `^ucx`, lets a component run.
pub fn allows(list: &str, component: &str) -> bool {
    let is_listed = list.trim_start_matches('^').split(',').any(|name| name == component);
    list.is_empty() || is_listed != list.starts_with('^')
}

pub fn user_directory() -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".openmpi"))
}
