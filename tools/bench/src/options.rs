//! The command line, which `make bench` fills from its variables.

use std::num::NonZero;
use std::path::{self, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;

use crate::measure::Kind;
use crate::site::{Place, Stack};

/// Times the plug-in beside its peers. `make bench NAME=VALUE` passes each as --name.
#[derive(Parser)]
pub struct Arguments {
    /// The OSU micro-benchmarks 7.4, installed or only built (else the project's own)
    #[arg(long, value_name = "DIR")]
    osu: Option<PathBuf>,
    /// The same, built for Debian 13's Open MPI 5.0
    #[arg(long, value_name = "DIR")]
    osu5: Option<PathBuf>,
    /// An mca_btl_openib.so built with rdma_cm, which openib needs on RoCE
    #[arg(long, value_name = "FILE", value_parser = file)]
    openib: Option<PathBuf>,
    /// An mca_btl_verbs.so to time (else the one built from this tree)
    #[arg(long, value_name = "FILE", value_parser = file)]
    plugin: Option<PathBuf>,
    /// adapter or soft-roce (both)
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = bed)]
    bed: Vec<Place>,
    /// Whose Open MPI, UCX and libfabric: host or debian13 (both, but with PLUGIN or HOSTS only host)
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = stack)]
    stack: Vec<Stack>,
    /// Two hosts with RDMA devices, instead of a bed. Both must see this tree, ~/.cache and OSU at the
    /// same paths. UCX_* and FI_* variables are passed on
    #[arg(long, value_name = "A,B", conflicts_with = "bed", value_parser = hosts)]
    hosts: Option<Place>,
    /// Runs of each contender, of which the median counts
    #[arg(long, value_name = "N")]
    rounds: Option<NonZero<usize>>,
    /// Of validation, latency, bandwidth, bibw, rate, send-rate, allreduce, alltoall, put, get,
    /// fetch-and-op, latency-mt, overlap and instructions (all). The last two run on the adapter alone,
    /// and instructions, also called idle, on the host's stack
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = group)]
    only: Vec<String>,
    /// Where the tables, the CSV and the plots go (target/bench)
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub struct Options {
    pub osu: Option<PathBuf>,
    pub osu5: Option<PathBuf>,
    pub openib: Option<PathBuf>,
    pub plugin: Option<PathBuf>,
    pub places: Vec<Place>,
    pub stacks: Vec<Stack>,
    pub rounds: Option<usize>,
    pub out: PathBuf,
    only: Vec<String>,
}

impl Options {
    pub fn new(it: Arguments) -> Result<Self> {
        let absolute = |path: Option<PathBuf>| path.map(path::absolute).transpose();
        let mut options = Self {
            osu: absolute(it.osu)?,
            osu5: absolute(it.osu5)?,
            openib: it.openib,
            plugin: it.plugin,
            places: it.bed.into_iter().chain(it.hosts).collect(),
            stacks: it.stack,
            rounds: it.rounds.map(NonZero::get),
            out: absolute(it.out)?.unwrap_or_else(|| bed::workspace().join("target/bench")),
            only: it.only,
        };
        if options.places.is_empty() {
            options.places = vec![Place::Adapter, Place::SoftRoce];
        }
        let is_on_hosts = matches!(options.places[..], [Place::Hosts(_)]);
        if options.stacks.is_empty() {
            options.stacks.push(Stack::Host);
            options
                .stacks
                .extend((!is_on_hosts && options.plugin.is_none()).then_some(Stack::Debian13));
        }
        ensure!(!is_on_hosts || options.stacks == [Stack::Host], "HOSTS run only STACK=host");
        ensure!(
            options.plugin.is_none() || options.stacks.len() == 1,
            "a PLUGIN is built for one Open MPI, so give one STACK"
        );
        Ok(options)
    }

    pub fn wants(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|word| word == name)
    }
}

fn file(name: &str) -> Result<PathBuf> {
    ensure!(path::Path::new(name).is_file(), "there is no such file");
    Ok(path::absolute(name)?)
}

fn word(text: &str) -> String {
    text.trim().to_lowercase().replace('_', "-")
}

fn bed(name: &str) -> Result<Place> {
    let known = [Place::Adapter, Place::SoftRoce].into_iter().find(|it| it.name() == word(name));
    known.context("expected adapter or soft-roce")
}

fn stack(name: &str) -> Result<Stack> {
    match &*word(name) {
        "host" => Ok(Stack::Host),
        "debian13" => Ok(Stack::Debian13),
        _ => bail!("expected host or debian13"),
    }
}

fn hosts(list: &str) -> Result<Place> {
    let names: Vec<_> =
        list.split([',', ' ']).filter(|it| !it.is_empty()).map(Into::into).collect();
    let hosts = <[String; 2]>::try_from(names).ok().filter(|[first, second]| first != second);
    Ok(Place::Hosts(hosts.context("expected two different hosts")?))
}

fn group(name: &str) -> Result<String> {
    let known = [&["validation", "instructions", "idle"], &Kind::groups()[..]].concat();
    ensure!(known.contains(&&*word(name)), "expected some of {}", known.join(", "));
    Ok(word(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(arguments: &[&str]) -> Result<Options> {
        Options::new(Arguments::try_parse_from([&["bench"], arguments].concat())?)
    }

    #[test]
    fn what_is_not_given_has_its_default() {
        let options = parse(&["--only=Rate, latency_mt"]).unwrap();
        assert_eq!(options.places, [Place::Adapter, Place::SoftRoce]);
        assert_eq!(options.stacks, [Stack::Host, Stack::Debian13]);
        assert_eq!(parse(&["--hosts=a,b"]).unwrap().stacks, [Stack::Host]);
        assert!(options.wants("rate") && options.wants("latency-mt") && !options.wants("latency"));
    }

    #[test]
    fn a_bad_value_is_named() {
        for (argument, complaint) in [
            ("--hosts=a,a", "expected two different hosts"),
            ("--bed=rxe", "expected adapter or soft-roce"),
            ("--stack=5", "expected host or debian13"),
            ("--only=speed", "expected some of validation,"),
        ] {
            let error = parse(&[argument]).err().unwrap().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
