//! Shows a benchmark's results as tables, JSON, CSV or a page of charts.

mod charts;
pub mod csv;
pub mod html;
mod legend;
mod matrix;
pub mod table;
