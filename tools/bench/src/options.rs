//! The command line, which `make bench` fills from its variables.

use std::path::{self, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use lexopt::prelude::*;

use crate::measure::Kind;
use crate::site::{Place, Stack};

pub const USAGE: &str = "\
Usage: make bench [NAME=VALUE...], or bench [--name VALUE...]

  OSU=DIR        the OSU micro-benchmarks 7.4, installed or only built (else the project's own)
  OSU5=DIR       the same, built for Debian 13's Open MPI 5.0
  OPENIB=FILE    an mca_btl_openib.so built with rdma_cm, which openib needs on RoCE
  PLUGIN=FILE    an mca_btl_verbs.so to time (else the one built from this tree)
  BED=NAME       adapter or soft-roce (both)
  STACK=NAME     whose Open MPI, UCX and libfabric: host or debian13 (both, but with PLUGIN or
                 HOSTS only host)
  HOSTS=A,B      two hosts with RDMA devices, instead of a bed. Both must see this tree,
                 ~/.cache and OSU at the same paths. UCX_* and FI_* variables are passed on.
  ROUNDS=N       runs of each contender, of which the median counts
  ONLY=NAME,...  of validation, latency, bandwidth, bibw, rate, send-rate, allreduce, alltoall,
                 put, get, fetch-and-op, latency-mt, overlap and instructions (all). The last two
                 run on the adapter alone, and instructions, also called idle, on the host's stack.
  OUT=DIR        where the tables, the CSV and the plots go (target/bench)";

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
    /// `None` asks for help. An empty value is no value, as with a variable that was not set.
    pub fn parse(mut parser: lexopt::Parser) -> Result<Option<Self>> {
        let mut options = Self {
            osu: None,
            osu5: None,
            openib: None,
            plugin: None,
            places: Vec::new(),
            stacks: Vec::new(),
            rounds: None,
            out: bed::workspace().join("target/bench"),
            only: Vec::new(),
        };
        while let Some(argument) = parser.next()? {
            let name = match argument {
                Long("help") | Short('h') => return Ok(None),
                Long(name) => name.to_uppercase(),
                other => bail!("{}\n{USAGE}", other.unexpected()),
            };
            let value = parser.value()?.string()?;
            if !value.is_empty() {
                options.set(&name, &value).with_context(|| format!("{name}={value}"))?;
            }
        }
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
        Ok(Some(options))
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let file = || -> Result<_> {
            ensure!(path::Path::new(value).is_file(), "there is no such file");
            Ok(Some(path::absolute(value)?))
        };
        match name {
            "OSU" => self.osu = Some(path::absolute(value)?),
            "OSU5" => self.osu5 = Some(path::absolute(value)?),
            "STACK" => {
                self.stacks =
                    list(&value.to_lowercase()).iter().map(stack).collect::<Result<_>>()?;
            }
            "OPENIB" => self.openib = file()?,
            "PLUGIN" => self.plugin = file()?,
            "OUT" => self.out = path::absolute(value)?,
            "ROUNDS" => {
                let rounds = value.trim().parse().ok().filter(|&rounds| rounds > 0);
                self.rounds = Some(rounds.context("expected a whole number, 1 or more")?);
            }
            "BED" | "HOSTS" if !self.places.is_empty() => bail!("give BED or HOSTS, not both"),
            "BED" => {
                self.places = list(&value.to_lowercase()).iter().map(bed).collect::<Result<_>>()?;
            }
            "HOSTS" => {
                let hosts = <[String; 2]>::try_from(list(value)).ok().filter(|[a, b]| a != b);
                self.places = vec![Place::Hosts(hosts.context("expected two different hosts")?)];
            }
            "ONLY" => {
                self.only = list(&value.to_lowercase().replace('_', "-"));
                let known = [&["validation", "instructions", "idle"], &Kind::groups()[..]].concat();
                if let Some(word) = self.only.iter().find(|word| !known.contains(&word.as_str())) {
                    bail!("{word} is none of {}", known.join(", "));
                }
            }
            _ => bail!("there is no such option\n{USAGE}"),
        }
        Ok(())
    }

    pub fn wants(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|word| word == name)
    }
}

fn list(value: &str) -> Vec<String> {
    value.split([',', ' ']).filter(|word| !word.is_empty()).map(Into::into).collect()
}

fn bed(name: impl AsRef<str>) -> Result<Place> {
    let known = [Place::Adapter, Place::SoftRoce].into_iter().find(|p| p.name() == name.as_ref());
    known.context("expected adapter or soft-roce")
}

fn stack(name: impl AsRef<str>) -> Result<Stack> {
    match name.as_ref() {
        "host" => Ok(Stack::Host),
        "debian13" => Ok(Stack::Debian13),
        _ => bail!("expected host or debian13"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(args: &[&str]) -> Result<Options> {
        Ok(Options::parse(lexopt::Parser::from_args(args))?.unwrap())
    }

    #[test]
    fn unset_variables_leave_the_defaults() {
        let options = parse(&["--bed=", "--hosts=", "--only=Rate, latency_mt"]).unwrap();
        assert_eq!(options.places, [Place::Adapter, Place::SoftRoce]);
        assert_eq!(options.stacks, [Stack::Host, Stack::Debian13]);
        assert_eq!(parse(&["--hosts=a,b"]).unwrap().stacks, [Stack::Host]);
        assert!(options.wants("rate") && options.wants("latency-mt") && !options.wants("latency"));
    }

    #[test]
    fn a_bad_value_is_named() {
        for (argument, complaint) in [
            ("--rounds=0", "ROUNDS=0: expected a whole number"),
            ("--hosts=a,a", "HOSTS=a,a: expected two different hosts"),
            ("--bed=rxe", "BED=rxe: expected adapter or soft-roce"),
            ("--stack=5", "STACK=5: expected host or debian13"),
            ("--only=speed", "ONLY=speed: speed is none of validation,"),
        ] {
            let error = format!("{:#}", parse(&[argument]).err().unwrap());
            assert!(error.starts_with(complaint), "{error}");
        }
    }
}
