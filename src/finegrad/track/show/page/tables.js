// A table that sorts by any column, and holds one page of its rows however many there are.
const PAGE_ROWS = 50;

// A column has a `title` and a `value` to sort by. `show` gives its content, if that is not the
// value, and `isNumber` puts it to the right and its largest first.
class Table {
  constructor(table, columns, { sortBy = null, pageRows = PAGE_ROWS, onClick = null } = {}) {
    Object.assign(this, { table, columns, pageRows, onClick, rows: [], first: 0 });
    this.sortBy = columns.find((column) => column.title === sortBy);
    this.isDescending = true;
    const head = table.createTHead().insertRow();
    this.headers = columns.map((column) => head.appendChild(element(
      "th", { className: column.isNumber ? "number" : "" },
      element("button", { onclick: () => this.sort(column) }, column.title))));
    this.body = table.createTBody();
    this.position = element("span");
    this.previous = element("button", { onclick: () => this.turn(-1) }, "Previous");
    this.next = element("button", { onclick: () => this.turn(1) }, "Next");
    table.createTFoot().insertRow().append(element(
      "td", { colSpan: columns.length }, this.position, this.previous, this.next));
  }

  sort(column) {
    this.isDescending = column === this.sortBy ? !this.isDescending : Boolean(column.isNumber);
    this.sortBy = column;
    this.setRows(this.rows);
  }

  setRows(rows) {
    this.rows = rows;
    if (this.sortBy) {
      const values = rows.map(this.sortBy.value), sign = this.isDescending ? -1 : 1;
      const compare = (a, b) => (values[a] < values[b] ? -sign : values[a] > values[b] ? sign : 0);
      this.rows = [...rows.keys()].sort(compare).map((index) => rows[index]);
    }
    this.headers.forEach((header, i) => {
      const order = this.isDescending ? "descending" : "ascending";
      if (this.columns[i] === this.sortBy) header.setAttribute("aria-sort", order);
      else header.removeAttribute("aria-sort");
    });
    this.first = 0;
    this.turn(0);
  }

  turn(pages) {
    this.first += pages * this.pageRows;
    const shown = this.rows.slice(this.first, this.first + this.pageRows);
    const last = this.first + shown.length;
    this.body.replaceChildren(...shown.map((row) => this.render(row)));
    this.position.textContent = shown.length === 0 ? "None" :
      `${formatCount(this.first + 1)} to ${formatCount(last)} of ${formatCount(this.rows.length)}`;
    this.previous.disabled = this.first === 0;
    this.next.disabled = last === this.rows.length;
    this.table.tFoot.hidden = shown.length > 0 && shown.length === this.rows.length;
  }

  render(row) {
    const cells = this.columns.map((column) => {
      const content = [(column.show ?? column.value)(row)].flat();
      const cell = element("td", { className: column.isNumber ? "number" : "" }, ...content);
      return Object.assign(cell, { title: cell.textContent });
    });
    return element("tr", { onclick: () => this.onClick?.(row) }, ...cells);
  }
}

const textColumn = (title, value) => ({ title, value });
// A negative value is an absent one.
const numberColumn = (title, value, format) => (
  { title, value, isNumber: true, show: (row) => (value(row) < 0 ? "" : format(value(row))) });
