//! The goals as an SVG bar chart. It has no background, and its colours suit light and dark ones.

use std::fmt::{self, Write};

use super::{Row, Unit};

const TEXT: &str = "#768390";
const MET: &str = "#2f81f7";
const SHORT: &str = "#d9730d";

const WIDTH: f64 = 980.0;
const ROW: f64 = 22.0;
const AGAINST_LEFT: f64 = 215.0;
const BARS_LEFT: f64 = 445.0;
const BARS_WIDTH: f64 = 340.0;

struct Panel {
    heading: &'static str,
    unit: Unit,
    /// The axis has this many steps of this size. A bar that is longer ends in an arrow.
    steps: (u32, f64),
}

const PANELS: [Panel; 2] = [
    Panel { heading: "Speed: more is better", unit: Unit::Times, steps: (5, 1.0) },
    Panel { heading: "Cost: less is better", unit: Unit::Percent, steps: (5, 0.25) },
];

pub fn draw(rows: &[Row]) -> Result<String, fmt::Error> {
    let (mut body, mut y) = (String::new(), 0.0);
    for panel in &PANELS {
        let rows: Vec<_> = rows.iter().filter(|row| row.unit() == panel.unit).collect();
        if !rows.is_empty() {
            y = panel.draw(&mut body, y + ROW, &rows)?;
        }
    }
    let legend = "Bars are medians, thin lines the range, and upright marks the goals.";
    text(&mut body, (BARS_LEFT, y + 6.0), "", legend)?;
    let height = y + ROW;
    Ok(format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{TEXT}">
<title>pgbase against its peers and its goals</title>
{body}</svg>
"#
    ))
}

impl Panel {
    fn end(&self) -> f64 {
        f64::from(self.steps.0) * self.steps.1
    }

    fn x(&self, value: f64) -> f64 {
        (BARS_LEFT + BARS_WIDTH * (value / self.end()).min(1.0)).round()
    }

    /// Returns where the next thing may go.
    fn draw(&self, svg: &mut String, top: f64, rows: &[&Row]) -> Result<f64, fmt::Error> {
        let bottom = top + ROW * (rows.len() as f64 + 0.5);
        text(svg, (8.0, top), r#" font-weight="bold" font-size="14""#, self.heading)?;
        text(svg, (AGAINST_LEFT, top), r#" font-weight="bold""#, "Against")?;
        for value in (0..=self.steps.0).map(|step| f64::from(step) * self.steps.1) {
            let x = self.x(value);
            text(svg, (x, top), r#" text-anchor="middle""#, &self.unit.brief(value))?;
            let line = format!("M{x} {}V{bottom}", top + ROW / 2.0);
            writeln!(svg, r#"<path d="{line}" stroke="{TEXT}" opacity="0.25"/>"#)?;
        }
        for (number, row) in (1..).zip(rows) {
            self.draw_row(svg, top + ROW * f64::from(number), row)?;
        }
        Ok(bottom + ROW / 2.0)
    }

    fn draw_row(&self, svg: &mut String, y: f64, row: &Row) -> fmt::Result {
        let Row { goal, value, .. } = row;
        let noun = match self.unit {
            Unit::Times => String::new(),
            _ => format!(": {}", goal.measure.noun().trim_start_matches("client ")),
        };
        text(svg, (8.0, y), "", &format!("{}{noun}", goal.title))?;
        text(svg, (AGAINST_LEFT, y), "", &goal.against.replace('`', ""))?;

        let colour = if row.is_met() { MET } else { SHORT };
        let (top, end) = (y - 6.0, self.x(value.median));
        let tip = if value.median > self.end() { "l8 6l-8 6" } else { "v12" };
        writeln!(
            svg,
            r#"<path d="M{BARS_LEFT} {top}H{end}{tip}H{BARS_LEFT}z" fill="{colour}" opacity="0.6"/>"#
        )?;
        let (least, most) = (self.x(value.least), self.x(value.most));
        writeln!(svg, r#"<path d="M{least} {y}H{most}" stroke="{colour}" stroke-width="2"/>"#)?;

        let mut label = self.unit.show(value.median);
        if !row.is_met() {
            label += ", short";
        }
        if goal.target > self.end() {
            write!(label, " (goal {})", self.unit.brief(goal.target))?;
        } else {
            let mark = format!("M{} {}v18", self.x(goal.target), y - 9.0);
            writeln!(svg, r#"<path d="{mark}" stroke="{TEXT}" stroke-width="3"/>"#)?;
        }
        let x = most.max(self.x(goal.target)) + 12.0;
        text(svg, (x, y), &format!(r#" fill="{colour}" font-weight="bold""#), &label)
    }
}

/// Text whose middle is at the height `y`.
fn text(svg: &mut String, (x, y): (f64, f64), attributes: &str, text: &str) -> fmt::Result {
    let text = text.replace('&', "&amp;").replace('<', "&lt;");
    writeln!(svg, r#"<text x="{x}" y="{}"{attributes}>{text}</text>"#, y + 4.0)
}
