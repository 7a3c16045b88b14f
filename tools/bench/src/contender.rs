//! The transports that are compared, and the settings that suit each best.
//!
//! Each is given no path but the device: no shared memory and no TCP.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Result, ensure};
use bed::OpenMpi;

use crate::measure::{Kind, Measure};
use crate::options::Options;
use crate::site::Place;

/// openib's rdma_cm method needs a per-peer queue first. The rest are its defaults.
const OPENIB_ROCE_QUEUES: &str =
    "P,128,256,192,128:S,2048,1024,1008,64:S,12288,1024,1008,64:S,65536,1024,1008,64";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    Verbs,
    /// The same again. The two differ only by noise.
    VerbsAgain,
    /// On an adapter that promises to place a write's bytes in order, as only mlx5 does.
    VerbsPromised,
    VerbsUncoalesced,
    Openib,
    Ucx,
    Libfabric,
}

use Contender::*;

impl Contender {
    pub const ALL: [Self; 7] =
        [Verbs, VerbsAgain, VerbsPromised, VerbsUncoalesced, Openib, Ucx, Libfabric];
    pub const PEERS: [Self; 3] = [Openib, Ucx, Libfabric];

    pub fn name(self) -> &'static str {
        match self {
            Verbs => "verbs",
            VerbsAgain => "verbs again",
            VerbsPromised => "verbs, promised",
            VerbsUncoalesced => "verbs, uncoalesced",
            Openib => "openib",
            Ucx => "UCX",
            Libfabric => "libfabric",
        }
    }

    pub fn is_peer(self) -> bool {
        Self::PEERS.contains(&self)
    }

    pub fn enters(self, measure: &Measure) -> bool {
        match self {
            VerbsUncoalesced => measure.has_small_bursts(),
            // The promise changes only eager RDMA.
            VerbsPromised => {
                matches!(measure.kind, Kind::Rate | Kind::SendRate | Kind::Latency)
                    && *measure.bytes.start() == 8
            }
            _ => true,
        }
    }
}

/// Where the contenders' components are.
pub struct Lineup {
    verbs: PathBuf,
    openib_with_rdmacm: Option<PathBuf>,
    is_open_mpi_5: bool,
}

impl Lineup {
    pub fn new(options: &Options, mpi: &OpenMpi) -> Result<Self> {
        let plugin = options.plugin.clone().map_or_else(|| mpi.plugin(), Ok)?;
        let openib = options.openib.as_ref().map(|file| alone(file, "mca_btl_openib.so"));
        Ok(Self {
            verbs: alone(&plugin, "mca_btl_verbs.so")?,
            openib_with_rdmacm: openib.transpose()?,
            is_open_mpi_5: mpi.is_5_or_later(),
        })
    }

    /// Why a contender is known not to run. Any other failure is found by trying.
    pub fn obstacle(
        &self,
        contender: Contender,
        place: &Place,
        kind: Kind,
    ) -> Option<&'static str> {
        match (contender, place) {
            (Libfabric, Place::Adapter) => Some("it needs rdma_cm, which the adapter lacks"),
            (Openib, _) if self.is_open_mpi_5 => Some("Open MPI 5 has no openib"),
            (Openib, Place::SoftRoce) if self.openib_with_rdmacm.is_none() => {
                Some("on RoCE it needs a build with rdma_cm, which Debian's is not: see OPENIB")
            }
            (Openib, Place::SoftRoce) if kind == Kind::LatencyMt => {
                Some("its rdma_cm method refuses MPI_THREAD_MULTIPLE")
            }
            _ => None,
        }
    }

    /// Where a contender's component is, unless it is Open MPI's own.
    pub fn component_path(&self, contender: Contender, place: &Place) -> Option<String> {
        let directory = match contender {
            Verbs | VerbsAgain | VerbsPromised | VerbsUncoalesced => Some(&self.verbs),
            Openib if *place != Place::Adapter => self.openib_with_rdmacm.as_ref(),
            Openib | Ucx | Libfabric => None,
        };
        directory.map(|directory| format!("{}:SYSTEM_DEFAULT", directory.display()))
    }

    /// Lower-case names are MCA parameters, and upper-case ones are environment variables.
    pub fn settings(&self, contender: Contender, place: &Place, kind: Kind) -> Vec<Setting> {
        let verbs = [("pml", "ob1"), ("btl", "self,verbs"), ("btl_verbs_summary", "1")];
        let mut settings = match contender {
            Verbs | VerbsAgain => verbs.into(),
            VerbsPromised => [&verbs[..], &[("SOFTWARE_ADAPTER_PROMISES_ORDER", "1")]].concat(),
            VerbsUncoalesced => [&verbs[..], &[("btl_verbs_use_message_coalescing", "0")]].concat(),
            Openib => self.openib_settings(place, kind),
            Ucx => ucx_settings(place),
            Libfabric => self.libfabric_settings(kind),
        };
        // What the user has chosen for the hardware wins.
        if matches!(place, Place::Hosts(_)) {
            settings.retain(|(name, _)| env::var_os(name).is_none());
        }
        settings
    }

    fn openib_settings(&self, place: &Place, kind: Kind) -> Vec<Setting> {
        let mut settings = vec![
            ("pml", "ob1"),
            ("btl", "self,openib"),
            ("osc", "rdma"),
            ("btl_openib_allow_ib", "1"),
            ("btl_openib_warn_no_device_params_found", "0"),
        ];
        if *place != Place::Adapter && self.openib_with_rdmacm.is_some() {
            settings.push(("btl_openib_cpc_include", "rdmacm"));
            settings.push(("btl_openib_receive_queues", OPENIB_ROCE_QUEUES));
        }
        if *place == Place::SoftRoce {
            // 4096 bytes. A device that it does not know gets 1024.
            settings.push(("btl_openib_mtu", "5"));
        } else if matches!(kind, Kind::Rate | Kind::SendRate | Kind::Bandwidth | Kind::Bibw) {
            // Its eager ring then holds a whole window, instead of 16 messages.
            settings.push(("btl_openib_eager_rdma_num", "128"));
        }
        settings
    }

    fn libfabric_settings(&self, kind: Kind) -> Vec<Setting> {
        // Open MPI 5 has no one-sided component that sends messages.
        let has_btl = self.is_open_mpi_5 && kind.is_one_sided();
        vec![
            ("pml", "cm"),
            ("mtl", "ofi"),
            ("osc", if self.is_open_mpi_5 { "rdma" } else { "pt2pt" }),
            ("btl", if has_btl { "self,ofi" } else { "self" }),
            ("mtl_ofi_provider_include", "verbs"),
            // The default asks for a longer completion queue than Soft-RoCE has.
            ("FI_UNIVERSE_SIZE", "8"),
        ]
    }
}

pub type Setting = (&'static str, &'static str);

fn ucx_settings(place: &Place) -> Vec<Setting> {
    // On hardware `ib` lets it take its mlx5 transports, which bypass libibverbs.
    let is_hardware = matches!(place, Place::Hosts(_));
    let mut settings = vec![
        ("pml", "ucx"),
        ("osc", "ucx"),
        ("btl", "self"),
        ("pml_ucx_tls", "any"),
        ("pml_ucx_devices", "any"),
        ("UCX_TLS", if is_hardware { "ib,self" } else { "rc_verbs,ud_verbs,self" }),
    ];
    if *place == Place::SoftRoce {
        // With its check of the GID on, its wire-up times out there.
        settings.extend([("UCX_IB_GID_INDEX", "1"), ("UCX_UD_VERBS_ETH_DGID_CHECK", "n")]);
    }
    if *place == Place::Adapter {
        // Left to itself it sends 64 KiB in eager pieces there, which takes twice as long.
        settings.push(("UCX_RNDV_THRESH", "16k"));
    }
    settings
}

/// A directory that holds a copy of `file` called `name`, and no other component.
fn alone(file: &Path, name: &str) -> Result<PathBuf> {
    let content = fs::read(file)?;
    ensure!(content.starts_with(b"\x7fELF"), "{} is not a shared library", file.display());
    bed::cached("components", (name, &content), |to| Ok(fs::write(to.join(name), &content)?))
}
