//! Small SVG plots of the medians. Each names its bed, since a picture travels without its page.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::contender::Contender;
use crate::measure::{Kind, Unit, size_text, value_text};
use crate::results::Row;

const WIDTH: u32 = 720;
const FONT: (&str, u32) = ("sans-serif", 15);
const GREY: RGBColor = RGBColor(0x59, 0x63, 0x6e);

/// The contenders that are drawn, in colours that the colour-blind can tell apart.
const SERIES: [(Contender, RGBColor); 5] = [
    (Contender::Verbs, RGBColor(0x00, 0x72, 0xb2)),
    (Contender::VerbsUncoalesced, RGBColor(0x56, 0xb4, 0xe9)),
    (Contender::Openib, RGBColor(0xe6, 0x9f, 0x00)),
    (Contender::Ucx, RGBColor(0x00, 0x9e, 0x73)),
    (Contender::Libfabric, RGBColor(0xcc, 0x79, 0xa7)),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

fn values(row: &Row) -> impl DoubleEndedIterator<Item = (Contender, RGBColor, f64)> {
    SERIES.into_iter().filter_map(|(who, colour)| Some((who, colour, row.value(who)?)))
}

/// Bars of message rate and latency at 8 B, if either was measured.
pub fn headline(rows: &[Row], bed: &str) -> Result<Option<String>> {
    let find = |kind| rows.iter().find(|row| row.kind == kind && row.bytes == 8);
    let panels: Vec<&Row> = [Kind::Rate, Kind::Latency].into_iter().filter_map(find).collect();
    let Some(most_bars) = panels.iter().map(|row| values(row).count()).max() else {
        return Ok(None);
    };
    document(78 + 26 * most_bars as u32, bed, |area| {
        area.split_evenly((1, 2)).iter().zip(&panels).try_for_each(|(area, row)| bars(area, row))
    })
}

fn bars(area: &Area, row: &Row) -> Result<()> {
    let name = if row.kind == Kind::Rate { "8 B message rate" } else { "8 B latency" };
    let bars: Vec<_> = values(row).rev().collect();
    let longest = bars.iter().map(|bar| bar.2).fold(0.0, f64::max);
    let mut chart = ChartBuilder::on(area)
        .caption(title(name, row.kind), FONT)
        .margin(6)
        .build_cartesian_2d(-0.85 * longest..1.4 * longest, 0.0..bars.len() as f64)?;
    for ((contender, colour, value), level) in bars.into_iter().zip((0..).map(f64::from)) {
        chart.draw_series([Rectangle::new(
            [(0.0, level + 0.15), (value, level + 0.85)],
            colour.filled(),
        )])?;
        let labels = [
            (contender.name().into(), -0.8 * longest),
            (value_text(value), value + 0.04 * longest),
        ];
        chart.draw_series(
            labels.map(|(text, x): (String, _)| Text::new(text, (x, level + 0.7), FONT)),
        )?;
    }
    Ok(())
}

/// One measure against message size, on logarithmic axes, if it was measured.
pub fn against_size(rows: &[Row], kind: Kind, name: &str, bed: &str) -> Result<Option<String>> {
    let rows: Vec<&Row> = rows.iter().filter(|row| row.kind == kind).collect();
    let all = || rows.iter().flat_map(|row| values(row)).map(|point| point.2);
    let Some((least, most)) = all().reduce(f64::min).zip(all().reduce(f64::max)) else {
        return Ok(None);
    };
    let sizes = rows[0].bytes as f64..rows[rows.len() - 1].bytes as f64;
    document(344, bed, |area| {
        let mut chart = ChartBuilder::on(area)
            .caption(title(name, kind), FONT)
            .margin(16)
            .x_label_area_size(20)
            .y_label_area_size(50)
            .build_cartesian_2d(
                sizes.log_scale().base(4.0),
                (least / 1.2..most * 1.2).log_scale(),
            )?;
        (chart.configure_mesh().max_light_lines(0).label_style(FONT))
            .x_label_formatter(&|&bytes| size_text(bytes.round() as u64))
            .y_label_formatter(&|&value| value_text(value))
            .draw()?;
        // The first is drawn last, on top.
        for (contender, colour) in SERIES.into_iter().rev() {
            let points: Vec<_> = rows
                .iter()
                .filter_map(|row| Some((row.bytes as f64, row.value(contender)?)))
                .collect();
            let pen = colour.stroke_width(2);
            if !points.is_empty() {
                let curve = chart.draw_series(LineSeries::new(points, pen))?;
                curve
                    .label(contender.name())
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], pen));
            }
        }
        let mut legend = chart.configure_series_labels();
        Ok(legend
            .position(SeriesLabelPosition::UpperLeft)
            .background_style(WHITE)
            .label_font(FONT)
            .draw()?)
    })
}

fn document(
    height: u32,
    bed: &str,
    draw: impl FnOnce(&Area) -> Result<()>,
) -> Result<Option<String>> {
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        area.fill(&WHITE)?;
        let (plot, foot) = area.split_vertically(height - 26);
        draw(&plot)?;
        foot.draw_text(&format!("On {bed}"), &FONT.into_font().color(&GREY), (16, 4))?;
        area.present()?;
    }
    Ok(Some(svg))
}

fn title(name: &str, kind: Kind) -> String {
    let better = if kind.unit() == Unit::Microseconds { "lower" } else { "higher" };
    format!("{name}, {} ({better} is better)", kind.unit().symbol())
}
