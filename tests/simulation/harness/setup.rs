//! What a world is made of: ranks with their settings and ports, and the network's weather.

use device_model::Profile;
use mca_btl_verbs::protocol::config::{Config, EagerRdma};
use mca_btl_verbs::protocol::fabric::Capabilities;
use mca_btl_verbs::protocol::wire::modex::{Link, Method, Port};
use mca_btl_verbs::settings::parse_receive_queues;

use super::Habits;
use super::network::{Weather, lid_of};

/// A link with a way to connect over it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Connects by datagrams.
    InfiniBand,
    /// Connects by rdma_cm.
    Roce,
    Iwarp,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::InfiniBand, Self::Roce, Self::Iwarp];
}

/// A device with one port.
#[derive(Clone, Copy, Debug)]
pub struct RailSetup {
    pub kind: Kind,
    pub profile: Profile,
    /// Ports reach each other within a subnet, and across them only if the weather is routed.
    pub subnet: u8,
    pub mtu_bytes: u16,
}

impl RailSetup {
    pub fn new(kind: Kind) -> Self {
        let profile = if kind == Kind::Iwarp { Profile::iwarp() } else { Profile::infiniband() };
        let profile = Profile { writes_in_order: true, ..profile };
        Self { kind, profile, subnet: 0, mtu_bytes: 4096 }
    }

    pub fn port(&self, rank: usize, rail: usize) -> Port {
        let lid = lid_of(rank, rail);
        let [high, low] = lid.to_be_bytes();
        let ip = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 10, self.subnet, high, low];
        let gid = [0xfe, 0x80, 0, 0, 0, 0, 0, self.subnet, 0, 0, 0, 0, 0, 0, high, low];
        let (link, method, gid, ip) = match self.kind {
            Kind::InfiniBand => (Link::InfiniBand, Method::Udcm, gid, [0; 16]),
            Kind::Roce => (Link::Roce, Method::Rdmacm, ip, ip),
            Kind::Iwarp => (Link::Iwarp, Method::Rdmacm, ip, ip),
        };
        Port {
            link,
            method,
            device: rail as u8,
            near: true,
            gid,
            ip,
            subnet_bits: 112,
            number: 1,
            lid: lid.into(),
            pkey: 0x7fff.into(),
            mtu_bytes: self.mtu_bytes.into(),
            service: 1.into(),
            fallback: 0.into(),
            device_name: *b"model\0\0\0\0\0\0\0\0\0\0\0",
        }
    }

    pub fn capabilities(&self, rank: usize, rail: usize) -> Capabilities {
        let profile = &self.profile;
        let has_shared = profile.srq && !profile.iwarp;
        Capabilities {
            name: format!("model{rail}:1"),
            port: self.port(rank, rail),
            max_inline_bytes: profile.max_inline_bytes as usize,
            max_queue_depth: profile.max_queue_depth as usize,
            max_shared_depth: if has_shared { profile.max_queue_depth as usize } else { 0 },
            max_queue_pairs: 1 << 17,
            max_completions: profile.max_cq_depth as usize,
            read_depth: profile.max_reads,
            overtakes_reads: profile.overtakes_reads,
            max_request_bytes: profile.max_message_bytes.into(),
            atomics: profile.atomics,
            page_bytes: profile.page_bytes.max(4096) as usize,
        }
    }
}

#[derive(Clone, Debug)]
pub struct RankSetup {
    pub config: Config,
    pub rails: Vec<RailSetup>,
    pub habits: Habits,
    /// The fallible fabric call, counted from 1, that fails.
    pub failing_call: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub seed: u64,
    pub ranks: Vec<RankSetup>,
    pub weather: Weather,
}

impl Setup {
    /// The product's defaults, but without probes, whose completions would hide a missing one.
    pub fn new(kind: Kind, ranks: usize) -> Self {
        let config =
            Config { expected_peers: ranks - 1, probe_interval: None, ..Config::default() };
        let rails = vec![RailSetup::new(kind)];
        let rank = RankSetup { config, rails, habits: Habits::default(), failing_call: None };
        Self { seed: 0, ranks: vec![rank; ranks], weather: Weather::default() }
    }

    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub fn weather(self, weather: Weather) -> Self {
        Self { weather, ..self }
    }

    pub fn config(mut self, change: impl Fn(&mut Config)) -> Self {
        self.ranks.iter_mut().for_each(|rank| change(&mut rank.config));
        self
    }

    pub fn eager_rdma(self, mode: EagerRdma) -> Self {
        self.config(|config| config.eager_rdma = mode)
    }

    /// Has every message go in a SEND of its own.
    pub fn plain(self) -> Self {
        self.eager_rdma(EagerRdma::Off).config(|config| config.coalescing = false)
    }

    pub fn device_atomics(self) -> Self {
        self.config(|config| config.software_atomics = Some(false))
    }

    pub fn probing(self) -> Self {
        self.config(|config| config.probe_interval = Config::default().probe_interval)
    }

    /// Sets `receive_queues`.
    pub fn queues(self, text: &str) -> Self {
        let queues = parse_receive_queues(text).unwrap();
        self.config(|config| config.queues = queues.clone())
    }

    pub fn profile(mut self, change: impl Fn(&mut Profile)) -> Self {
        let rails = self.ranks.iter_mut().flat_map(|rank| &mut rank.rails);
        rails.for_each(|rail| change(&mut rail.profile));
        self
    }

    pub fn habits(mut self, habits: Habits) -> Self {
        self.ranks.iter_mut().for_each(|rank| rank.habits = habits);
        self
    }

    /// Gives every rank this many rails, each on a subnet of its own.
    pub fn rails(mut self, count: u8) -> Self {
        for rank in &mut self.ranks {
            rank.rails = (0..count).map(|subnet| RailSetup { subnet, ..rank.rails[0] }).collect();
        }
        self
    }
}
