//! Settings as people really type them, and what they come to mean.

mod properties;
mod queues;
mod values;

use mca_btl_verbs::settings::{self, Error, Given, Settings};

/// Resolves `name=value` pairs. Names are written without their leading `btl_`.
fn resolve(pairs: &[&str]) -> Result<Settings, Error> {
    settings::resolve(|name| {
        let prefix = format!("{}=", name.strip_prefix("btl_")?);
        let value = pairs.iter().find_map(|pair| pair.strip_prefix(&prefix))?;
        Some(Given { value: value.into(), origin: "test".into() })
    })
}

#[track_caller]
fn accepted(pairs: &[&str]) -> Settings {
    resolve(pairs).unwrap()
}

#[track_caller]
fn refusal(pairs: &[&str]) -> String {
    resolve(pairs).unwrap_err().to_string()
}
