//! Shows the plug-in at work: a timed job, and then one whose link is pulled.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, bail};
use bed::{Bed, Guests, Host, Job, OpenMpi, workspace};

/// Longer than the device retries.
const OUTAGE: Duration = Duration::from_secs(10);

pub fn run() -> Result<()> {
    let mpi = OpenMpi::host()?;
    time_a_job(&mpi)?;
    pull_the_link(&mpi)
}

fn time_a_job(mpi: &OpenMpi) -> Result<()> {
    let pingpong = mpi.compile(&[workspace().join("tools/bench/programs/pingpong.c")])?;
    let bed = Bed::host_or_guest()?;
    println!("Bed: {bed}");
    println!("Job: 2 ranks of Open MPI {} with --mca btl self,verbs", mpi.version());

    let tests = "latency 8 2000 rate 8 100 bandwidth 1048576 2".split(' ');
    let output = Job::new(mpi, pingpong).args(tests).summary().run(&bed)?.checked()?;
    let summary = output.summary()?;
    for port in &summary.rank(0).ports {
        println!(
            "Port: {}:{}, MTU {}, connected by {}",
            port.device, port.port, port.mtu_bytes, port.method
        );
    }
    println!();
    for line in output.stdout.lines() {
        let [test, bytes, value, unit] = line.split(' ').collect::<Vec<_>>()[..] else {
            bail!("the benchmark printed {line:?}");
        };
        println!("{test:<9} at {bytes:>7} B {:>12.2} {unit}", value.parse::<f64>()?);
    }
    println!("\nThe plug-in carried {} messages.", summary.total("messages_sent"));
    Ok(())
}

/// Always in guests, whose links are ours to pull.
fn pull_the_link(mpi: &OpenMpi) -> Result<()> {
    let program = mpi.compile(&[workspace().join("tools/bed/programs/outage.c")])?;
    let bed = Bed::guests(&Guests::two())?;
    println!("\nBed: {bed}");
    let last_round = bed.fresh_directory()?.join("last-round");
    let job = Job::new(mpi, program).arg(&last_round).start(&bed)?;
    job.wait_for("running")?;
    println!("The only link goes down for {} s under a running job.", OUTAGE.as_secs());
    bed.shell(Host::Second, "ip link set net0 down")?;
    thread::sleep(OUTAGE);
    bed.shell(Host::Second, "ip link set net0 up")?;
    fs::write(last_round, "")?;
    let output = job.wait()?.checked()?;
    print!("{}", output.stderr);
    println!("{}", output.stdout.lines().last().unwrap_or_default());
    Ok(())
}
