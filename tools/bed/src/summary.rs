//! Reads what `btl_verbs_summary=1` makes each rank print at finalize.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

const MARK: &str = "btl_verbs: rank=";

/// One port that a rank used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub device: String,
    pub port: u8,
    pub gid: String,
    pub mtu_bytes: u32,
    pub method: String,
    pub rdma_bytes: u64,
    pub registration_cache: String,
}

#[derive(Clone, Debug, Default)]
pub struct Rank {
    pub rank: usize,
    pub host: String,
    pub ports: Vec<Port>,
    pub counters: BTreeMap<String, u64>,
}

impl Rank {
    /// Panics if there is no such counter, so that a misspelt name cannot pass for zero.
    pub fn counter(&self, name: &str) -> u64 {
        *self.counters.get(name).unwrap_or_else(|| panic!("no counter {name} in {self:?}"))
    }
}

/// In order of rank. Spawned jobs and reopened sessions repeat rank numbers, and get entries of
/// their own.
#[derive(Clone, Debug)]
pub struct Summary {
    pub ranks: Vec<Rank>,
}

impl Summary {
    /// Text with no summary in it is an error.
    pub fn parse(text: &str) -> Result<Self> {
        let mut ranks = Vec::new();
        let mut ports: BTreeMap<usize, Vec<Port>> = BTreeMap::new();
        for (_, line) in text.lines().filter_map(|line| line.split_once(MARK)) {
            let mut read_line = || -> Result<()> {
                let (rank, rest) = line.split_once(' ').context("no fields")?;
                let rank = rank.parse()?;
                let mut fields = fields(rest)?;
                let host = fields.remove("host").context("no host")?.into();
                if fields.contains_key("device") {
                    ports.entry(rank).or_default().push(port(&fields)?);
                } else {
                    let ports = ports.remove(&rank).unwrap_or_default();
                    ranks.push(Rank { rank, host, ports, counters: counters(&fields)? });
                }
                Ok(())
            };
            read_line().with_context(|| format!("bad summary line: {MARK}{line}"))?;
        }
        ensure!(!ranks.is_empty(), "no rank printed a summary");
        ranks.sort_by_key(|entry| entry.rank);
        Ok(Self { ranks })
    }

    /// Panics if that rank printed no summary.
    pub fn rank(&self, rank: usize) -> &Rank {
        let entry = self.ranks.iter().find(|entry| entry.rank == rank);
        entry.unwrap_or_else(|| panic!("no rank {rank} in {self:?}"))
    }

    /// A counter's sum over the ranks.
    pub fn total(&self, counter: &str) -> u64 {
        self.ranks.iter().map(|rank| rank.counter(counter)).sum()
    }
}

type Fields<'line> = BTreeMap<&'line str, &'line str>;

fn fields(line: &str) -> Result<Fields<'_>> {
    let words = line.split_whitespace();
    words.map(|word| word.split_once('=').context("a field without a value")).collect()
}

fn counters(fields: &Fields) -> Result<BTreeMap<String, u64>> {
    fields.iter().map(|(&name, value)| Ok((name.into(), value.parse()?))).collect()
}

fn port(fields: &Fields) -> Result<Port> {
    let field = |name| fields.get(name).copied().with_context(|| format!("no {name}"));
    Ok(Port {
        device: field("device")?.into(),
        port: field("port")?.parse()?,
        gid: field("gid")?.into(),
        mtu_bytes: field("mtu")?.parse()?,
        method: field("method")?.into(),
        rdma_bytes: field("rdma_bytes")?.parse()?,
        // The benchmark also runs builds that print none.
        registration_cache: field("registration_cache").unwrap_or_default().into(),
    })
}
