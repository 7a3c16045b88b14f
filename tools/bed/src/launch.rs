//! The environment in which `mpirun` starts quickly, needs no ssh and stays inside its bed.

use anyhow::Result;

use crate::bed::{Bed, Kind, active_host_device};
use crate::cache::script;
use crate::command::Command;
use crate::open_mpi::OpenMpi;

pub(crate) const COMPONENT_PATH: &str = "mca_base_component_path";

impl OpenMpi {
    /// Tells an `mpirun` that has no program yet where the ranks find components.
    pub fn set_component_path(&self, mpirun: Command, path: &str, bed: &Bed) -> Result<Command> {
        if !self.is_5_or_later() {
            return Ok(mpirun.args(["--mca", COMPONENT_PATH, path]));
        }
        // Unless PMIx has a path of its own it takes this one, complains, and can crash a daemon.
        Ok(mpirun
            .env(&format!("OMPI_MCA_{COMPONENT_PATH}"), path)
            .env(&format!("PMIX_MCA_{COMPONENT_PATH}"), bed.fresh_directory()?)
            .env("PMIX_MCA_pcompress_base_silence_warning", "1"))
    }

    /// Readies `command` to run this Open MPI's `mpirun` on `bed`. A `Job` does so itself.
    pub fn prepare_launch(&self, command: Command, bed: &Bed) -> Result<Command> {
        let in_guest = matches!(bed.kind, Kind::Guests { .. });
        let mut command = command
            .env("OMPI_ALLOW_RUN_AS_ROOT", "1")
            .env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
            .env("SHELL", "/bin/sh")
            // These plug-ins load graphics, XML and PCI libraries that no job here needs.
            .env("HWLOC_PLUGINS_PATH", "/nonexistent");
        if !in_guest {
            command = command.env("TMPDIR", bed.fresh_directory()?);
        }

        // By way of a link, since Open MPI splits the agent's path at spaces.
        let agent = bed.fresh_directory()?.join("agent");
        let agent_script = script(if in_guest { "rsh-guest.sh" } else { "rsh-local.sh" });
        std::os::unix::fs::symlink(agent_script, &agent)?;

        if !self.is_5_or_later() {
            return Ok(command
                .env("OMPI_MCA_plm_rsh_agent", agent)
                .env("OMPI_MCA_plm_rsh_no_tree_spawn", "1")
                .env("OMPI_MCA_oob_tcp_if_include", if in_guest { "control" } else { "lo" }));
        }
        command =
            command.env("PRTE_MCA_plm_ssh_agent", agent).env("PRTE_MCA_plm_ssh_no_tree_spawn", "1");
        if matches!(bed.kind, Kind::Native) && active_host_device().is_some() {
            // A real port's addresses exist only in the host's own namespace.
            return Ok(command);
        }
        command.private_network = !in_guest;
        Ok(command.env("PRTE_MCA_prte_if_include", "control"))
    }
}
