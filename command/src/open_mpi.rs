//! What the Open MPI on the path says of itself and of its settings.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use mca_btl_verbs::settings::{ENVIRONMENT_PREFIX, GIVEN_PREFIX, Given, PREFIX, dump};

/// MCA parameters, by name.
pub type Parameters = BTreeMap<String, String>;

/// The variables by which `mpirun` would find a batch system, or a job that it is part of.
const JOB_VARIABLES: [&str; 8] = [
    "SLURM_",
    "PBS_",
    "LSB_",
    "SGE_",
    "PMIX_SERVER",
    "PMIX_RANK",
    "PMIX_NAMESPACE",
    "PRTE_LAUNCHED",
];

pub struct OpenMpi {
    /// The output of `ompi_info --parsable`: lines of fields that colons join.
    report: String,
    /// Where it says why a component did not load, or a file did not parse.
    pub complaints: String,
}

fn as_variables(parameters: &Parameters) -> impl Iterator<Item = (String, &String)> {
    parameters.iter().map(|(name, value)| (format!("{ENVIRONMENT_PREFIX}{name}"), value))
}

/// The text on one line, without Open MPI's rules of dashes.
pub fn one_line(text: &str) -> String {
    text.split_whitespace().filter(|word| !word.starts_with("---")).collect::<Vec<_>>().join(" ")
}

impl OpenMpi {
    /// Asks with `parameters` set, on top of the environment's.
    pub fn query(parameters: &Parameters) -> Result<Self> {
        let output = Command::new("ompi_info")
            .args(["--parsable", "--all", "--internal", "--level", "9"])
            .envs(as_variables(parameters))
            .output()
            .context("cannot run ompi_info")?;
        let [report, complaints] =
            [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
        let this = Self { report, complaints };
        let complaints = one_line(&this.complaints);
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
        dump::field(&self.report, name, "value")
    }

    pub fn help(&self, name: &str) -> Option<&str> {
        dump::field(&self.report, name, "help")
    }

    /// A parameter that does not have its default.
    pub fn given(&self, name: &str) -> Option<Given> {
        dump::given(&self.report, name)
    }

    /// The settings that the plug-in has read, if it is loaded.
    pub fn given_to_plugin(&self) -> impl Iterator<Item = (String, Given)> {
        let prefix = format!("{PREFIX}{GIVEN_PREFIX}");
        let names = self.report.lines().filter_map(|line| line.split(':').nth(4));
        names.filter_map(move |variable| {
            let name = variable.strip_prefix(&prefix)?;
            let (value, origin) = (self.parameter(variable)?.into(), self.help(variable)?.into());
            Some((name.into(), Given { value, origin }))
        })
    }

    /// Those with a line that Open MPI cannot parse. The line numbers that it gives are wrong.
    pub fn unparsed_files(&self) -> Vec<&str> {
        let errors = self.complaints.lines().filter(|line| line.contains("keyval parser: "));
        let places = errors.filter_map(|it| it.split_once(" file ")?.1.rsplit_once(" at line "));
        let mut files: Vec<_> = places.map(|(file, _)| file).collect();
        files.sort_unstable();
        files.dedup();
        files
    }

    /// Whether a setting is from the site's file that nothing overrides.
    pub fn is_forced(&self, given: &Given) -> bool {
        self.parameter("mca_base_override_param_file")
            .is_some_and(|it| given.origin.starts_with(it))
    }

    /// The directories that a component path names, in order.
    pub fn component_directories(&self, path: &str) -> Vec<PathBuf> {
        let expand = |entry| match entry {
            "SYSTEM_DEFAULT" | "SYS_DEFAULT" => self.field("path:pkglibdir").map(PathBuf::from),
            "USER_DEFAULT" | "USR_DEFAULT" => Some(env::home_dir()?.join(".openmpi/components")),
            _ => Some(entry.into()),
        };
        path.split(':').filter_map(expand).collect()
    }
}

/// The parameters that `mpirun` puts in the environment of a rank on this host. From Open MPI 5 on, that
/// is how a rank gets those of `--tune` files, and Debian 13 replaces the component path there.
pub fn parameters_of_a_rank(options: &[String]) -> Result<Parameters> {
    let is_of_a_job = |name: &str| JOB_VARIABLES.iter().any(|start| name.starts_with(start));
    let output = Command::new("mpirun")
        .env_clear()
        .envs(env::vars_os().filter(|(name, _)| !is_of_a_job(&name.to_string_lossy())))
        .args(["--allow-run-as-root", "--timeout", "60", "--bind-to", "none"])
        .args(options)
        .args(["-n", "1", "env", "--null"])
        .stdin(Stdio::null())
        .output()
        .context("cannot run it")?;
    let [variables, complaints] =
        [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    ensure!(output.status.success(), "{}", one_line(&complaints));
    let parameters =
        variables.split('\0').filter_map(|it| it.strip_prefix(ENVIRONMENT_PREFIX)?.split_once('='));
    Ok(parameters.map(|(name, value)| (name.into(), value.into())).collect())
}
