//! The look of the command's tables.

use comfy_table::{CellAlignment, Row, Table, presets};

/// Rows in aligned columns, without rules: the first column to the left, the others to the right.
pub fn table(heading: impl Into<Row>, rows: impl IntoIterator<Item = impl Into<Row>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(heading).add_rows(rows);
    for column in table.column_iter_mut() {
        if column.index == 0 {
            column.set_padding((0, 0));
        } else {
            column.set_padding((2, 0)).set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}
