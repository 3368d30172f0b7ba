//! Line plots and interval plots as SVG.

use anyhow::Result;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use std::ops::Range;

/// The dimensions of the plots, in pixels.
const WIDTH: i32 = 520;
const AXES_HEIGHT: i32 = 320;
const LEGEND_ROW_HEIGHT: i32 = 20;
const LEGEND_SAMPLE_WIDTH: i32 = 22;
const INTERVAL_ROW_HEIGHT: i32 = 24;
const FONT: (&str, u32) = ("sans-serif", 15);

/// A colour-blind-safe palette (Okabe and Ito), with grey first for a baseline. Further lines repeat
/// it with dashes.
const PALETTE: [[u8; 3]; 8] = [
    [70, 70, 70],
    [213, 94, 0],
    [0, 114, 178],
    [0, 158, 115],
    [204, 121, 167],
    [230, 159, 0],
    [86, 180, 233],
    [150, 140, 20],
];

/// One series of a line plot.
pub struct Line {
    /// The label in the legend.
    pub name: String,
    /// `(x, y)` in data coordinates.
    pub points: Vec<(f64, f64)>,
}

/// One row of an interval plot.
pub struct Interval {
    /// The label left of the row.
    pub name: String,
    /// The point estimate. Without it, the row has only its label.
    pub value: Option<f64>,
    /// The low and the high end of the confidence interval.
    pub bounds: Option<[f64; 2]>,
    /// Whether the row is coloured by the sign of `value`. Otherwise it is grey.
    pub is_resolved: bool,
}

/// Returns an SVG plot of `lines`, 520 pixels wide, with a legend below the axes.
///
/// The index of a line selects its style, so a line without points keeps the styles of several plots
/// aligned; it has no legend entry. Points that are not finite are skipped. If every x is an
/// integer, only integer ticks get labels.
pub fn plot_lines(lines: &[Line], x_label: &str, y_label: &str) -> Result<String> {
    plot_layers(lines, &[], &[], x_label, y_label)
}

/// Like [`plot_lines`], with the curves `samples[i]` drawn thin and translucent under `lines[i]`,
/// in its colour.
pub fn plot_means(
    lines: &[Line],
    samples: &[Vec<Vec<(f64, f64)>>],
    x_label: &str,
    y_label: &str,
) -> Result<String> {
    plot_layers(lines, samples, &[], x_label, y_label)
}

/// Like [`plot_lines`], with a shaded band under each line. `bands[i]` has `(x, [low, high])` for `lines[i]`.
pub fn plot_bands(
    lines: &[Line],
    bands: &[Vec<(f64, [f64; 2])>],
    x_label: &str,
    y_label: &str,
) -> Result<String> {
    let trace_polygon = |band: &Vec<(f64, [f64; 2])>| {
        let lower_edge = band.iter().map(|&(x, [low, _])| (x, low));
        lower_edge.chain(band.iter().rev().map(|&(x, [_, high])| (x, high))).collect()
    };
    plot_layers(lines, &[], &Vec::from_iter(bands.iter().map(trace_polygon)), x_label, y_label)
}

/// Draws `polygons`, then `samples`, then `lines`. Equal indices have the same colour.
fn plot_layers(
    lines: &[Line],
    samples: &[Vec<Vec<(f64, f64)>>],
    polygons: &[Vec<(f64, f64)>],
    x_label: &str,
    y_label: &str,
) -> Result<String> {
    let curves =
        lines.iter().map(|line| &line.points).chain(samples.iter().flatten()).chain(polygons);
    let points = curves.flat_map(|curve| iter_finite(curve));
    let is_x_integer = points.clone().all(|(x, _)| x.fract() == 0.0);
    let x_range = compute_axis_range(points.clone().map(|(x, _)| x), 0.02);
    let y_range = compute_axis_range(points.map(|(_, y)| y), 0.05);
    let legend = lay_out_legend(lines);
    let height = legend.last().map_or(AXES_HEIGHT, |entry| entry.y + LEGEND_ROW_HEIGHT);
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (WIDTH as u32, height as u32));
        let area = area.into_drawing_area();
        area.fill(&WHITE)?;
        let (axes_area, _) = area.split_vertically(AXES_HEIGHT);
        let mut builder = ChartBuilder::on(&axes_area);
        builder.margin(14).margin_right(24).margin_bottom(4);
        builder.x_label_area_size(42).y_label_area_size(66);
        let mut chart = builder.build_cartesian_2d(x_range, y_range)?;
        let format_x_tick =
            |x: &f64| if is_x_integer && x.fract() != 0.0 { String::new() } else { format_tick(x) };
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(x_label).x_labels(7).x_label_formatter(&format_x_tick);
        mesh.y_desc(y_label).y_labels(7).y_label_formatter(&format_tick);
        mesh.max_light_lines(0).label_style(FONT).bold_line_style(BLACK.mix(0.08)).draw()?;
        chart.draw_series(polygons.iter().enumerate().map(|(line_index, vertices)| {
            Polygon::new(Vec::from_iter(iter_finite(vertices)), get_color(line_index).mix(0.15))
        }))?;
        for (line_index, curves) in samples.iter().enumerate() {
            for curve in curves {
                let style = get_color(line_index).mix(0.3);
                chart.draw_series(LineSeries::new(iter_finite(curve), style))?;
            }
        }
        let text_style = TextStyle::from(FONT).pos(Pos::new(HPos::Left, VPos::Center));
        for LegendEntry { line_index, label, x, y } in legend {
            let points: Vec<_> = iter_finite(&lines[line_index].points).collect();
            let style = get_color(line_index).filled().stroke_width(2);
            if points.len() < 20 {
                chart.draw_series(points.iter().map(|&point| Circle::new(point, 3, style)))?;
            }
            let sample = [(x, y), (x + LEGEND_SAMPLE_WIDTH, y)];
            match line_index / PALETTE.len() {
                0 => {
                    chart.draw_series(LineSeries::new(points, style))?;
                    area.draw(&PathElement::new(sample, style))?;
                }
                cycle => {
                    let dash_length = (8 / cycle).max(1) as u32;
                    chart.draw_series(DashedLineSeries::new(points, dash_length, 4, style))?;
                    area.draw(&DashedPathElement::new(sample, dash_length, 4, style))?;
                }
            }
            area.draw_text(&label, &text_style, (x + LEGEND_SAMPLE_WIDTH + 6, y))?;
        }
        area.present()?;
    }
    Ok(svg)
}

/// Returns an SVG forest plot, 520 pixels wide: a point and a bar for each of `intervals`, from top
/// to bottom, and a vertical line at 0. The upper x axis and each row are 24 pixels high.
pub fn plot_intervals(intervals: &[Interval], x_label: &str) -> Result<String> {
    let labels: Vec<_> = intervals.iter().map(|row| truncate_label(&row.name, 32)).collect();
    let label_width = labels.iter().map(|label| estimate_text_width(label)).max().unwrap_or(0) + 20;
    let values = intervals.iter().flat_map(|row| row.bounds.into_iter().flatten().chain(row.value));
    let x_range = compute_axis_range(values.filter(|x| x.is_finite()).chain([0.0]), 0.05);
    let row_count = intervals.len().max(1) as i32;
    let mut svg = String::new();
    {
        let size = (WIDTH as u32, (INTERVAL_ROW_HEIGHT * (row_count + 1) + 46) as u32);
        let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        area.fill(&WHITE)?;
        let mut builder = ChartBuilder::on(&area);
        builder.margin_left(label_width).margin_right(20).margin_bottom(4);
        builder.top_x_label_area_size(INTERVAL_ROW_HEIGHT).x_label_area_size(42);
        let bottom = -f64::from(row_count);
        let mut chart = builder.build_cartesian_2d(x_range, bottom..0.0)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_y_mesh().x_labels(7).x_label_formatter(&format_tick).max_light_lines(0);
        mesh.label_style(FONT).bold_line_style(BLACK.mix(0.08)).draw()?;
        let align_text = |side| TextStyle::from(FONT).pos(Pos::new(side, VPos::Center));
        let x_label_position = ((WIDTH + label_width - 20) / 2, size.1 as i32 - 12);
        area.draw_text(x_label, &align_text(HPos::Center), x_label_position)?;
        chart.draw_series([PathElement::new([(0.0, bottom), (0.0, 0.0)], BLACK)])?;
        for (row_index, (row, label)) in (0..).zip(intervals.iter().zip(&labels)) {
            let y = -f64::from(row_index) - 0.5;
            let label_position = (label_width - 8, chart.backend_coord(&(0.0, y)).1);
            area.draw_text(label, &align_text(HPos::Right), label_position)?;
            let Some(value) = row.value.filter(|value| value.is_finite()) else { continue };
            let style = match row.is_resolved {
                false => RGBColor(130, 130, 130),
                true => get_color(if value < 0.0 { 1 } else { 2 }),
            };
            let style = style.filled().stroke_width(2);
            let bounds = row.bounds.filter(|bounds| bounds.iter().all(|x| x.is_finite()));
            chart.draw_series(bounds.map(|xs| PathElement::new(xs.map(|x| (x, y)), style)))?;
            chart.draw_series([Circle::new((value, y), 4, style)])?;
        }
        area.present()?;
    }
    Ok(svg)
}

fn get_color(index: usize) -> RGBColor {
    let [red, green, blue] = PALETTE[index % PALETTE.len()];
    RGBColor(red, green, blue)
}

fn iter_finite(points: &[(f64, f64)]) -> impl Iterator<Item = (f64, f64)> + Clone {
    points.iter().copied().filter(|(x, y)| x.is_finite() && y.is_finite())
}

/// Replaces the middle of a `name` of over `max_length` characters with an ellipsis, because the
/// names of runs may share a long prefix or a long suffix.
fn truncate_label(name: &str, max_length: usize) -> String {
    let mut label: Vec<_> = name.chars().collect();
    if label.len() > max_length {
        label.splice(max_length / 3..label.len() - 2 * max_length / 3, ['…']);
    }
    label.into_iter().collect()
}

/// Returns an estimate in pixels, because the viewer chooses the font.
fn estimate_text_width(text: &str) -> i32 {
    text.chars().map(|character| if character.len_utf8() > 2 { 12 } else { 7 }).sum()
}

/// Returns the range of `values`, extended on each side by `relative_margin` of its length.
fn compute_axis_range(
    values: impl Iterator<Item = f64> + Clone,
    relative_margin: f64,
) -> Range<f64> {
    let min = values.clone().reduce(f64::min).unwrap_or(0.0);
    let max = values.reduce(f64::max).unwrap_or(1.0);
    // Means of a constant differ by rounding errors, which ticks cannot resolve.
    let margin = match max - min {
        length if length > 1e-5 * max.abs() => relative_margin * length,
        _ if max == 0.0 => 0.5,
        _ => 0.1 * max.abs(),
    };
    min - margin..max + margin
}

/// Formats a tick with up to 7 significant digits, in scientific notation if it is very small or large.
fn format_tick(value: &f64) -> String {
    let rounded: f64 = format!("{value:.6e}").parse().unwrap_or(*value);
    match rounded.abs() {
        0.0..1e-15 => "0".into(),
        1e-3..1e7 => rounded.to_string(),
        _ => format!("{rounded:e}"),
    }
}

/// The legend entry of one line.
struct LegendEntry {
    line_index: usize,
    label: String,
    /// The left edge and the vertical centre, in pixels.
    x: i32,
    y: i32,
}

/// Returns an entry for each of `lines` that has points, in rows that wrap at the plot's width.
fn lay_out_legend(lines: &[Line]) -> Vec<LegendEntry> {
    const LEFT: i32 = 24;
    let (mut x, mut y) = (LEFT, AXES_HEIGHT + LEGEND_ROW_HEIGHT / 2);
    let mut entries = Vec::new();
    for (line_index, line) in lines.iter().enumerate() {
        if iter_finite(&line.points).next().is_none() {
            continue;
        }
        let label = truncate_label(&line.name, 60);
        let width = LEGEND_SAMPLE_WIDTH + 6 + estimate_text_width(&label);
        if x > LEFT && x + width > WIDTH {
            (x, y) = (LEFT, y + LEGEND_ROW_HEIGHT);
        }
        entries.push(LegendEntry { line_index, label, x, y });
        x += width + 18;
    }
    entries
}

/// Returns a 160x120 SVG plot of `precisions`, which are at evenly spaced recalls from 0 to 1.
pub fn plot_precision_recall(precisions: &[f64]) -> Result<String> {
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (160, 120)).into_drawing_area();
        let mut builder = ChartBuilder::on(&area);
        builder.margin(7).x_label_area_size(16).y_label_area_size(24);
        let mut chart = builder.build_cartesian_2d(0.0..1.0, 0.0..1.0)?;
        let mut mesh = chart.configure_mesh();
        mesh.x_labels(3).y_labels(3).max_light_lines(0).set_all_tick_mark_size(2);
        mesh.label_style(("sans-serif", 12)).bold_line_style(BLACK.mix(0.08)).draw()?;
        let last_index = (precisions.len() - 1).max(1) as f64;
        let points = (0..)
            .zip(precisions)
            .map(|(index, &precision)| (f64::from(index) / last_index, precision));
        chart.draw_series(LineSeries::new(points, get_color(2).stroke_width(2)))?;
        area.present()?;
    }
    Ok(svg)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_keep_small_values_and_drop_rounding_errors() {
        let actual = [0.1 + 0.2, 2.5e-5, -3e-18, 120_000.0, -4e9].map(|value| format_tick(&value));
        assert_eq!(actual, ["0.3", "2.5e-5", "0", "120000", "-4e9"]);
    }

    #[test]
    fn plots_constant_and_non_finite_values_and_escapes_names() {
        let points = vec![(1.0, 1e-4), (2.0, f64::NAN), (3.0, 1e-4_f64.next_up())];
        let lines = [
            Line { name: "empty".into(), points: vec![(1.0, f64::INFINITY)] },
            Line { name: "<b>".into(), points },
        ];
        let svg = plot_lines(&lines, "step", "learning rate").unwrap();
        assert_eq!(svg.matches("<circle").count(), 2);
        assert!(svg.contains("1e-4") && svg.contains("&lt;b&gt;") && !svg.contains("empty"));
    }

    #[test]
    fn only_resolved_intervals_are_coloured() {
        let count_colors = |value: Option<f64>, is_resolved| {
            let bounds = value.map(|value| [value - 0.5, value + 0.5]);
            let row = Interval { name: "AP".into(), value, bounds, is_resolved };
            let svg = plot_intervals(&[row], "difference").unwrap();
            ["#D55E00", "#0072B2", "#828282"].map(|color| svg.contains(color))
        };
        assert_eq!(count_colors(Some(-1.0), true), [true, false, false]);
        assert_eq!(count_colors(Some(1.0), true), [false, true, false]);
        assert_eq!(count_colors(Some(1.0), false), [false, false, true]);
        assert_eq!(count_colors(None, false), [false; 3]);
    }

    #[test]
    fn legend_wraps_and_truncates_long_names() {
        let create_line = |name: String| Line { name, points: vec![(0.0, 0.0)] };
        let lines = ["a".into(), "b".into(), "c".repeat(200) + "end"].map(create_line);
        let [first, second, third] = &lay_out_legend(&lines)[..] else { panic!("expected 3") };
        assert!(first.y == second.y && first.x < second.x && third.y > second.y);
        assert!(third.label.ends_with("end") && third.label.chars().count() == 61);
    }
}
