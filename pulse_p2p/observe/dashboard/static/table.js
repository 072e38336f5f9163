// A table with search, sorting and pages. Only one page is ever in the document.

import { count, element, show } from "./text.js";

const PAGE_ROWS = 15;
const collator = new Intl.Collator("en", { numeric: true });
const button = (text, onclick) => element("button", { type: "button", onclick }, text);

export class Table {
  #rows = [];
  #page = 0;
  #direction = 1;

  /**
   * A column has a `title` and a `key` into the rows. It may have a `cell` function that draws a
   * value, a `rank` function to sort rows by, `isNumber`, and `isOptional` to hide it while it is
   * empty. `groupOf` names a row's group, which the menu above the table counts and filters by.
   */
  constructor(section, { noun, columns, sortedBy, groupOf }) {
    Object.assign(this, { section, noun, columns, groupOf });
    this.sorted = columns.find((column) => column.key === sortedBy);
    const label = `Search ${noun}`;
    this.search = element("input", { type: "search", placeholder: label, ariaLabel: label });
    this.search.oninput = () => this.#turnTo(0);
    this.filter = element("select", { ariaLabel: `Which ${noun} to show` });
    this.filter.onchange = () => this.#turnTo(0);
    this.headers = columns.map((column) => {
      const sort = button(column.title, () => this.#sortBy(column));
      return element("th", { scope: "col", className: column.isNumber ? "number" : "" }, sort);
    });
    this.body = element("tbody");
    const head = element("thead", {}, element("tr", {}, ...this.headers));
    this.frame = element(
      "div",
      { className: "frame", tabIndex: 0, role: "region", ariaLabel: `Table of ${noun}` },
      element("table", {}, head, this.body),
    );
    this.range = element("span", { className: "quiet range" });
    this.back = button("Previous", () => this.#turnTo(this.#page - 1));
    this.on = button("Next", () => this.#turnTo(this.#page + 1));
    this.controls = element("div", { className: "bar" }, this.search, this.filter);
    const pager = element("div", { className: "bar" }, this.range, this.back, this.on);
    section.append(this.controls, this.frame, pager);
  }

  /** `rows` is null to hide the table. `empty` is what to say if there are none. */
  update(rows, empty) {
    this.section.hidden = !rows;
    this.empty = empty;
    this.#rows = (rows ?? []).map((row) => {
      const words = this.columns.filter((column) => !column.isNumber).map(({ key }) => row[key]);
      return { ...row, words: words.join("\n").toLowerCase(), group: this.groupOf(row) };
    });
    this.columns.forEach(({ key, isOptional }, place) => {
      this.headers[place].hidden = isOptional && !this.#rows.some((row) => row[key]);
    });
    this.#countGroups();
    this.#turnTo(this.#page);
  }

  #countGroups() {
    const chosen = this.filter.value;
    const sizes = new Map(chosen ? [[chosen, 0]] : []);
    for (const { group } of this.#rows) sizes.set(group, (sizes.get(group) ?? 0) + 1);
    const options = [["", this.#rows.length], ...[...sizes].sort()].map(([value, size]) =>
      element("option", { value }, `${value || `All ${this.noun}`}: ${count(size)}`),
    );
    show(this.filter, options);
    this.filter.value = chosen;
  }

  #sortBy(column) {
    this.#direction = column === this.sorted ? -this.#direction : column.isNumber ? -1 : 1;
    this.sorted = column;
    this.#turnTo(0);
  }

  #found() {
    const wanted = this.search.value.trim().toLowerCase();
    const group = this.filter.value;
    const { key, rank = (row) => row[key] ?? -1 } = this.sorted;
    const order = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));
    return this.#rows
      .filter((row) => row.words.includes(wanted) && (!group || row.group === group))
      .sort((a, b) => this.#direction * order(rank(a), rank(b)));
  }

  #turnTo(page) {
    const found = this.#found();
    const last = Math.max(Math.ceil(found.length / PAGE_ROWS) - 1, 0);
    this.#page = Math.min(Math.max(page, 0), last);
    const start = this.#page * PAGE_ROWS;
    const rows = found.slice(start, start + PAGE_ROWS);
    show(this.body, rows.map((row) => this.#draw(row)));

    const direction = this.#direction > 0 ? "ascending" : "descending";
    this.headers.forEach((header, place) => {
      header.ariaSort = this.columns[place] === this.sorted ? direction : null;
    });
    const nothing = this.#rows.length ? "Nothing matches." : this.empty;
    const range = `${count(start + 1)} to ${count(start + rows.length)} of ${count(found.length)}`;
    this.range.textContent = rows.length ? range : nothing;
    this.controls.hidden = !this.#rows.length;
    this.frame.hidden = !rows.length;
    this.back.hidden = this.on.hidden = !last;
    // Not `disabled`, which would drop the keyboard's focus on the last page.
    this.back.ariaDisabled = this.#page === 0;
    this.on.ariaDisabled = this.#page === last;
  }

  #draw(row) {
    const cells = this.columns.map(({ title, key, isNumber, cell = isNumber ? count : String }) => {
      const content = row[key] === null ? "–" : cell(row[key]);
      const className = `${isNumber ? "number" : key}${row[key] === null ? " empty" : ""}`;
      const drawn = element("td", { className }, content);
      drawn.dataset.title = title; // on a phone, each cell carries its own heading
      return drawn;
    });
    return element("tr", {}, ...cells.filter((_, place) => !this.headers[place].hidden));
  }
}
