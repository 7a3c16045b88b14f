//! Reads what the benchmark programs, the devices and failing jobs print.

use anyhow::{Context, Result, ensure};

use crate::measure::{Kind, Measure};

/// A message size in bytes, and what was measured there.
pub type Point = (u64, f64);

/// A positive value for each of the measure's sizes.
pub fn points(measure: &Measure, stdout: &str) -> Result<Vec<Point>> {
    let read = |line: &str| -> Option<Point> {
        let mut words = line.split_whitespace();
        if measure.osu_program.is_none() && words.next()? != measure.kind.name() {
            return None;
        }
        let bytes: u64 = words.next()?.parse().ok()?;
        let has_rate = measure.osu_program == Some("osu_mbw_mr");
        let value: f64 = words.nth(has_rate.into())?.parse().ok()?;
        let is_converted = has_rate && measure.kind == Kind::Bandwidth;
        Some((bytes, if is_converted { value * bytes as f64 / 1e6 } else { value }))
    };
    let found: Vec<Point> = stdout.lines().filter_map(read).collect();
    let point = |size| {
        let point = found.iter().find(|point| point.0 == size);
        let &(_, value) = point.with_context(|| format!("it printed no figure for {size} B"))?;
        ensure!(value > 0.0 && value.is_finite(), "it printed {value} for {size} B");
        Ok((size, value))
    };
    measure.sizes().map(point).collect()
}

/// Whether OSU's `-c` checked something and found nothing wrong. Its one-sided programs end with
/// status 0 even after a failure.
pub fn is_validated(stdout: &str) -> bool {
    let says = |words: &[&str]| stdout.split_whitespace().any(|word| words.contains(&word));
    says(&["Pass", "PASSED:"]) && !says(&["Fail", "failed", "FAILED:"])
}

/// The most that any rank saw its device send, by `count-packets.sh` or by the software adapter.
pub fn device_traffic(stderr: &str) -> u64 {
    let count = |line: &str| {
        let (_, rest) = match line.split_once("software-adapter: pid=") {
            Some((_, fields)) => fields.split_once(" work_requests=")?,
            None => line.split_once("bench: packets=")?,
        };
        rest.split(' ').next()?.parse().ok()
    };
    stderr.lines().filter_map(count).max().unwrap_or(0)
}

/// The version in the heading of an OSU program's output.
pub fn osu_version(stdout: &str) -> Option<&str> {
    let heading = stdout.lines().find(|line| line.starts_with("# OSU"))?;
    Some(heading.rsplit_once(" v")?.1.trim())
}

/// The first sentence or so of a failing job's complaint.
pub fn complaint(stderr: &str) -> String {
    let is_ours = |line: &str| {
        ["bench: ", "software-adapter: pid=", "btl_verbs: rank="].iter().any(|m| line.contains(m))
    };
    let says_something = |line: &&str| line.contains(char::is_alphabetic) && !is_ours(line);
    let words = stderr.lines().filter(says_something).take(2).flat_map(str::split_whitespace);
    // "[host:pid]" would make each failure look new.
    let words = words.filter(|word| !(word.starts_with('[') && word.ends_with(']')));
    words.collect::<Vec<_>>().join(" ").chars().take(200).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measure(kind: Kind, osu_program: Option<&'static str>) -> Measure {
        Measure { kind, osu_program, bytes: 8..=16, iterations: 1, window: None }
    }

    #[test]
    fn figures_are_found_among_headings_and_warnings() {
        let osu = "# OSU MPI Latency Test v7.4\n# Size  Avg\n8  0.25\n8 ports lost\n16  0.50\n";
        let latency = measure(Kind::Latency, Some("osu_latency"));
        assert_eq!(points(&latency, osu).unwrap(), [(8, 0.25), (16, 0.5)]);
        assert_eq!(osu_version(osu), Some("7.4"));
        let own = "latency 8 9.0 us\nrate 8 3.0 msg/s\nrate 16 2.0 msg/s\n";
        assert_eq!(points(&measure(Kind::Rate, None), own).unwrap(), [(8, 3.0), (16, 2.0)]);
    }

    #[test]
    fn small_bandwidths_come_from_the_unrounded_rate() {
        let stdout = "8  0.01  1250.00\n16  0.02  1000.00\n";
        let read = |kind| points(&measure(kind, Some("osu_mbw_mr")), stdout).unwrap();
        assert_eq!(read(Kind::Rate), [(8, 1250.0), (16, 1000.0)]);
        assert_eq!(read(Kind::Bandwidth), [(8, 0.01), (16, 0.016)]);
    }

    #[test]
    fn a_missing_or_zero_figure_is_an_error() {
        let latency = measure(Kind::Latency, Some("osu_latency"));
        let error = |stdout| points(&latency, stdout).unwrap_err().to_string();
        assert_eq!(error("8 0.25\n"), "it printed no figure for 16 B");
        assert_eq!(error("8 0.00\n16 1.0\n"), "it printed 0 for 8 B");
    }

    #[test]
    fn validation_needs_a_pass_and_no_failure() {
        assert!(is_validated("8 0.49 Pass\n"));
        assert!(!is_validated("8 0.49\n"));
        assert!(!is_validated("8 0.49 Pass\n16 0.64 Fail\n"));
        assert!(!is_validated("PASSED: rank 0\nFAILED: rank 1\n"));
    }

    #[test]
    fn traffic_is_the_busiest_ranks() {
        assert_eq!(device_traffic("bench: packets=7\nbench: packets=12\n"), 12);
        assert_eq!(device_traffic("software-adapter: pid=9 post_calls=1 work_requests=5 a=8"), 5);
        assert_eq!(device_traffic("btl_verbs: rank=0 work_requests=5"), 0);
    }
}
