//! Small SVG plots of the medians. Each names its bed, since a picture travels without its page.

use std::fmt::{self, Formatter};

use crate::contender::Contender;
use crate::measure::{Kind, Unit, size_text, value_text};
use crate::results::Row;

const WIDTH: f64 = 720.0;
const GREY: &str = "#59636e";

/// The contenders that are drawn, in colours that the colour-blind can tell apart.
const SERIES: [(Contender, &str); 5] = [
    (Contender::Verbs, "#0072b2"),
    (Contender::VerbsUncoalesced, "#56b4e9"),
    (Contender::Openib, "#e69f00"),
    (Contender::Ucx, "#009e73"),
    (Contender::Libfabric, "#cc79a7"),
];

/// Bars of message rate and latency at 8 B, if either was measured.
pub fn headline(rows: &[Row], bed: &str) -> Option<String> {
    let find = |kind| rows.iter().find(|row| row.kind == kind && row.bytes == 8);
    let panels: Vec<&Row> = [Kind::Rate, Kind::Latency].into_iter().filter_map(find).collect();
    let most_bars = panels.iter().map(|row| values(row).count()).max()?;
    Some(document(78.0 + 26.0 * most_bars as f64, bed, |f| {
        [16.0, WIDTH / 2.0 + 8.0].iter().zip(&panels).try_for_each(|(&x, row)| bars(f, x, row))
    }))
}

fn values(row: &Row) -> impl Iterator<Item = (Contender, &'static str, f64)> {
    SERIES.into_iter().filter_map(|(who, colour)| Some((who, colour, row.value(who)?)))
}

fn bars(f: &mut Formatter<'_>, left: f64, row: &Row) -> fmt::Result {
    let name = if row.kind == Kind::Rate { "8 B message rate" } else { "8 B latency" };
    title(f, left, name, row.kind.unit())?;
    let longest = values(row).map(|bar| bar.2).fold(0.0, f64::max);
    for (index, (contender, colour, value)) in values(row).enumerate() {
        let (x, y, width) = (left + 122.0, 44.0 + 26.0 * index as f64, 160.0 * value / longest);
        writeln!(f, r#"<rect x="{x}" y="{y}" width="{width:.1}" height="18" fill="{colour}"/>"#)?;
        text(f, (x - 8.0, y + 13.0), r#"text-anchor="end""#, contender.name())?;
        text(f, (x + width + 6.0, y + 13.0), "", &value_text(value))?;
    }
    Ok(())
}

/// Maps values to pixels by their logarithm.
struct Axis {
    values: [f64; 2],
    pixels: [f64; 2],
}

impl Axis {
    fn at(&self, value: f64) -> f64 {
        let share = (value / self.values[0]).ln() / (self.values[1] / self.values[0]).ln();
        self.pixels[0] + share * (self.pixels[1] - self.pixels[0])
    }
}

/// One measure against message size, on logarithmic axes, if it was measured.
pub fn against_size(rows: &[Row], kind: Kind, name: &str, bed: &str) -> Option<String> {
    let rows: Vec<&Row> = rows.iter().filter(|row| row.kind == kind).collect();
    let all = || rows.iter().flat_map(|row| values(row)).map(|point| point.2);
    let lowest = all().reduce(f64::min)?.log10().floor() as i32;
    let highest = all().reduce(f64::max)?.log10().floor() as i32 + 1;
    let sizes = [rows.first()?.bytes as f64, rows.last()?.bytes as f64];
    let x = Axis { values: sizes, pixels: [64.0, WIDTH - 170.0] };
    let y = Axis { values: [10f64.powi(lowest), 10f64.powi(highest)], pixels: [290.0, 46.0] };

    Some(document(344.0, bed, |f| {
        title(f, 16.0, name, kind.unit())?;
        let ([left, right], [bottom, top]) = (x.pixels, y.pixels);
        for power in lowest..=highest {
            let (value, decimals) = (10f64.powi(power), (-power).max(0) as usize);
            let level = y.at(value);
            writeln!(f, r##"<path d="M{left} {level:.1}H{right}" stroke="#e1e4e8"/>"##)?;
            let label = format!("{value:.decimals$}");
            text(f, (left - 8.0, level + 4.0), r#"text-anchor="end""#, &label)?;
        }
        for row in rows.iter().rev().step_by(2) {
            let place = x.at(row.bytes as f64);
            writeln!(f, r##"<path d="M{place:.1} {top}V{bottom}" stroke="#f0f2f4"/>"##)?;
            let style = r#"text-anchor="middle" font-size="11""#;
            text(f, (place, bottom + 18.0), style, &size_text(row.bytes))?;
        }
        curves(f, &rows, &x, &y)
    }))
}

fn curves(f: &mut Formatter<'_>, rows: &[&Row], x: &Axis, y: &Axis) -> fmt::Result {
    let mut series = SERIES.to_vec();
    series.retain(|&(contender, _)| rows.iter().any(|row| row.value(contender).is_some()));
    // The first is drawn last, on top.
    for (index, &(contender, colour)) in series.iter().enumerate().rev() {
        let point = |row: &&Row| {
            Some(format!("{:.1},{:.1}", x.at(row.bytes as f64), y.at(row.value(contender)?)))
        };
        let points = rows.iter().filter_map(point).collect::<Vec<_>>().join(" ");
        let pen = format!(r#"fill="none" stroke="{colour}" stroke-width="2""#);
        writeln!(f, r#"<polyline points="{points}" {pen}/>"#)?;
        let (left, level) = (x.pixels[1] + 16.0, y.pixels[1] + 10.0 + 20.0 * index as f64);
        writeln!(f, r#"<path d="M{left} {level}h18" {pen}/>"#)?;
        text(f, (left + 24.0, level + 4.0), "", contender.name())?;
    }
    Ok(())
}

fn document(height: f64, bed: &str, body: impl Fn(&mut Formatter<'_>) -> fmt::Result) -> String {
    let svg = fmt::from_fn(|f| {
        write!(f, r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" "#)?;
        writeln!(f, r#"viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">"#)?;
        writeln!(f, r#"<rect width="{WIDTH}" height="{height}" rx="6" fill="white"/>"#)?;
        body(f)?;
        text(f, (16.0, height - 12.0), &format!(r#"fill="{GREY}""#), &format!("On {bed}"))?;
        writeln!(f, "</svg>")
    });
    svg.to_string()
}

fn title(f: &mut Formatter<'_>, left: f64, name: &str, unit: Unit) -> fmt::Result {
    let better = if unit == Unit::Microseconds { "lower" } else { "higher" };
    let words = format!("{name}, {} ({better} is better)", unit.symbol());
    text(f, (left, 26.0), r#"font-size="13" font-weight="bold""#, &words)
}

fn text(f: &mut Formatter<'_>, (x, y): (f64, f64), style: &str, words: &str) -> fmt::Result {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    writeln!(f, r#"<text x="{x:.1}" y="{y:.1}" {style}>{words}</text>"#)
}
