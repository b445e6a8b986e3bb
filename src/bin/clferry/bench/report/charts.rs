//! The charts of the HTML report, as SVG.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::bench::model::results::Row;
use crate::bench::report::matrix::Matrix;
use crate::size;

const FONT: (&str, i32) = ("sans-serif", 17);

/// Okabe and Ito's colours, which stay apart under colour blindness. The first is clferry's.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(230, 159, 0),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(0, 0, 0),
];
const GREY: RGBColor = RGBColor(130, 130, 130);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

fn svg(size: (i32, i32), draw: impl FnOnce(&Area<'_>) -> Result<()>) -> Result<String> {
    let mut text = String::new();
    {
        let area =
            SVGBackend::with_string(&mut text, (size.0 as u32, size.1 as u32)).into_drawing_area();
        area.fill(&WHITE)?;
        draw(&area)?;
        area.present()?;
    }
    Ok(text)
}

fn write(area: &Area<'_>, text: &str, at: (i32, i32), align: HPos) -> Result<()> {
    Ok(area.draw_text(text, &TextStyle::from(FONT).pos(Pos::new(align, VPos::Center)), at)?)
}

/// Bandwidth against size, with a line for each method. `rows` is not empty.
pub fn lines(title: &str, rows: &[&Row]) -> Result<String> {
    let span = |of: fn(&Row) -> Option<f64>| {
        let values = rows.iter().filter_map(|row| of(row));
        values.fold((f64::MAX, 0.0f64), |(low, high), value| (low.min(value), high.max(value)))
    };
    let (sizes, (slowest, fastest)) =
        (span(|row| Some((row.bytes as f64).log2())), span(|row| row.gb_per_s));
    // A peer copy within one GPU would flatten every other line.
    let by_decades = fastest > 200.0;
    let height = |rate: f64| if by_decades { rate.log10() } else { rate };
    let range = if by_decades {
        height(slowest).floor()..height(fastest).ceil()
    } else {
        0.0..fastest * 1.05
    };
    let mut methods = Vec::new();
    rows.iter()
        .for_each(|row| methods.extend((!methods.contains(&row.method)).then_some(row.method)));
    svg((860, 440), |area| {
        let mut chart = ChartBuilder::on(area)
            .caption(title, FONT)
            .margin(15)
            .margin_right(180)
            .x_label_area_size(45)
            .y_label_area_size(60)
            .build_cartesian_2d(sizes.0 - 0.5..sizes.1 + 0.5, range.clone())?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(FONT)
            .x_labels(((sizes.1 - sizes.0) as usize + 1).min(9))
            .y_labels(if by_decades { (range.end - range.start) as usize + 1 } else { 7 })
            .x_label_formatter(&|log| size::show(log.exp2().round() as usize))
            .y_label_formatter(&|&y| {
                format!("{}", if by_decades { 10f64.powf(y) } else { y } as f32)
            })
            .x_desc("size")
            .y_desc("GB/s")
            .draw()?;
        for (index, &method) in methods.iter().enumerate() {
            let own = rows.iter().filter(|row| row.method == method);
            let mut points: Vec<_> = own
                .filter_map(|row| Some(((row.bytes as f64).log2(), height(row.gb_per_s?))))
                .collect();
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
            let colour = if method == "ceiling" { GREY } else { COLOURS[index % COLOURS.len()] };
            let (style, y) = (
                colour.filled().stroke_width(if index == 0 { 4 } else { 2 }),
                60 + 26 * index as i32,
            );
            chart.draw_series(LineSeries::new(points, style).point_size(3))?;
            area.draw(&PathElement::new([(695, y), (720, y)], style))?;
            write(area, method, (728, y), HPos::Left)?;
        }
        Ok(())
    })
}

/// A bar for each row's time.
pub fn bars(rows: &[&Row]) -> Result<String> {
    let longest = rows.iter().filter_map(|row| row.median_s).fold(0.0, f64::max);
    svg((860, 30 * rows.len() as i32 + 10), |area| {
        for (row, y) in rows.iter().zip((20..).step_by(30)) {
            let end = 231 + row.median_s.map_or(0, |time| (520.0 * time / longest) as i32);
            let colour = match row.method {
                "clferry" => COLOURS[0],
                single if single.starts_with("single") => COLOURS[2],
                _ => COLOURS[1],
            };
            area.draw(&Rectangle::new([(230, y - 11), (end, y + 11)], colour.filled()))?;
            write(area, row.method, (220, y), HPos::Right)?;
            let remark =
                if row.moves_nothing { " (moves nothing here, so it is not counted)" } else { "" };
            write(area, &(row.shown_time() + remark), (end + 8, y), HPos::Left)?;
        }
        Ok(())
    })
}

/// Better cells are darker.
pub fn grid(matrix: &Matrix<'_>) -> Result<String> {
    let (count, middle) =
        (matrix.ends.len() as i32, |column: i32, line: i32| (35 + 76 * column, 50 + 32 * line));
    svg(((76 * count + 80).max(425), 32 * count + 80), |area| {
        write(area, &matrix.title, (5, 18), HPos::Left)?;
        for (line, from) in (1..).zip(&matrix.ends) {
            write(area, from, middle(0, line), HPos::Center)?;
            write(area, from, middle(line, 0), HPos::Center)?;
            for (column, to) in (1..).zip(&matrix.ends) {
                if let (Some((text, merit)), (x, y)) = (matrix.cell(from, to), middle(column, line))
                {
                    let shade = COLOURS[1].mix(0.1 + 0.8 * merit.sqrt());
                    area.draw(&Rectangle::new(
                        [(x - 37, y - 15), (x + 37, y + 15)],
                        shade.filled(),
                    ))?;
                    write(area, &text, (x, y), HPos::Center)?;
                }
            }
        }
        Ok(())
    })
}
