// The three panes of code, linked by source line.

const TOKENS = {
  source: /(#.*)|\b(kernel|fn|grid|for|while|in|if|elif|else|return|out|inout|const|tune|temp|from|import|require|example)\b/g,
  ir: /(".*?")|\b((?:tile|sm|scf|func)\.\w+)(?![\w<])/g,
  ptx: /(\/\/.*|^\s*\.(?:loc|reg|file) .*)|(?<=^\s*(?:@\S+ )?)((?:\w*mma|tcgen05|cp|ld|st|atom|red|ldmatrix|stmatrix|mbarrier|bar)\.\S+)/g,
};

function coloured(text, tokens) {
  const parts = [];
  let done = 0;
  for (const found of text.matchAll(tokens)) {
    parts.push(text.slice(done, found.index), html("span", { class: found[1] ? "comment" : "keyword" }, found[0]));
    done = found.index + found[0].length;
  }
  return [...parts, text.slice(done)];
}

class Pane {
  constructor(id, name) {
    this.id = id;
    this.status = html("output");
    this.list = html("div", {
      class: "lines", tabindex: 0, role: "listbox", "aria-label": name,
      onclick: (event) => this.pick(this.rows.indexOf(event.target.closest(".line"))),
      onkeydown: (event) => this.press(event),
    });
    byId(id).firstElementChild.append(this.status);
    byId(id).append(this.list);
  }

  show({ lines, keys }, counts = new Map()) {
    this.keys = keys;
    this.cursor = -1;
    this.matches = [];
    this.rows = lines.map((text, i) => html(
      "div",
      { class: "line", role: "option", id: `${this.id}-${i + 1}`, "data-number": i + 1, "data-count": counts.get(keys[i]) ?? "" },
      coloured(text, TOKENS[this.id]),
    ));
    this.list.replaceChildren();
    for (const row of this.rows) this.list.append(row);
  }

  mark(key) {
    for (const i of this.matches) this.rows[i].classList.remove("match");
    this.matches = this.keys.flatMap((each, i) => (key && each === key ? [i] : []));
    for (const i of this.matches) this.rows[i].classList.add("match");
    const count = this.matches.length;
    this.status.textContent = key && this.id !== "source" ? `${count} line${count === 1 ? "" : "s"}` : "";
  }

  // To the first match that multiplies or touches memory, if any does: the rest is mostly addresses.
  reveal() {
    const telling = this.matches.find((i) => /mma|\.global|\.(dot|load|store|fetch|copy)/.test(this.rows[i].textContent));
    if (this.matches.length) this.moveTo(telling ?? this.matches[0], true);
  }

  moveTo(index, centred) {
    this.rows[this.cursor]?.removeAttribute("aria-selected");
    this.cursor = index;
    const row = this.rows[index], list = this.list;
    row.setAttribute("aria-selected", "true");
    list.setAttribute("aria-activedescendant", row.id);
    const highest = row.offsetTop, lowest = row.offsetTop + row.offsetHeight - list.clientHeight;
    if (list.scrollTop > highest || list.scrollTop < lowest) {
      list.scrollTop = centred ? highest - list.clientHeight / 3 : Math.min(Math.max(list.scrollTop, lowest), highest);
    }
  }

  pick(index) {
    if (index < 0) return;
    this.moveTo(index, false);
    if (this.keys[index] !== code.key) code.select(this.keys[index], this);
  }

  press(event) {
    if (event.ctrlKey || event.metaKey) return;
    const last = this.rows.length - 1, page = Math.floor(this.list.clientHeight / this.rows[0].offsetHeight);
    const move = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity }[event.key];
    const runs = this.matches.filter((line, i) => this.matches[i - 1] !== line - 1);
    if (move) this.pick(Math.min(Math.max(this.cursor + move, 0), last));
    else if (event.key === "n" && runs.length) this.moveTo(runs.find((i) => i > this.cursor) ?? runs[0], true);
    else if (event.key === "p" && runs.length) this.moveTo(runs.findLast((i) => i < this.cursor) ?? runs.at(-1), true);
    else if (event.key === "[" || event.key === "]") code.showPass(byId("pass").selectedIndex + (event.key === "]" ? 1 : -1));
    else if (event.key === "Escape") code.select("");
    else return;
    event.preventDefault();
  }
}

const code = {
  key: "",
  source: new Pane("source", "Source"),
  ir: new Pane("ir", "IR"),
  ptx: new Pane("ptx", "PTX"),
  instructions: new Map(),

  start() {
    data.ptx.keys.forEach((key, i) => {
      if (data.ptx.lines[i].endsWith(";")) this.instructions.set(key, (this.instructions.get(key) ?? 0) + 1);
    });
    const last = data.passes.length - 1;
    byId("pass").append(...data.passes.map(({ name, listing }, i) => html(
      "option", {},
      i === 0 ? "tile, before any pass" : i === last ? `final, after ${name}` : `after ${name}${listing ? "" : " (same)"}`,
    )));
    byId("file").append(...data.files.map((file) => html("option", {}, file.name)));
    byId("pass").addEventListener("change", (event) => this.showPass(event.target.selectedIndex));
    byId("file").addEventListener("change", (event) => this.showFile(event.target.selectedIndex));
    this.showFile(parseInt(keyOf(data.facts.place)) || 0);
    this.showPass(last);
    this.ptx.show(data.ptx);
  },

  showFile(number) {
    byId("file").selectedIndex = number;
    const lines = data.files[number].text.replace(/\n$/, "").split("\n");
    this.source.show({ lines, keys: lines.map((_, i) => `${number}:${i + 1}`) }, this.instructions);
    this.source.mark(this.key);
  },

  showPass(number) {
    if (!data.passes[number]) return;
    byId("pass").selectedIndex = number;
    this.ir.show(data.passes.findLast((pass, i) => i <= number && pass.listing).listing);
    this.ir.mark(this.key);
    this.ir.reveal();
  },

  showEntry(name) {
    this.ptx.moveTo(data.ptx.lines.indexOf(`.visible .entry ${name}(`), true);
  },

  // The pane that the choice came from stays where it is.
  select(key, origin = null) {
    this.key = key;
    if (key && parseInt(key) !== byId("file").selectedIndex) this.showFile(parseInt(key));
    for (const pane of [this.source, this.ir, this.ptx]) {
      pane.mark(key);
      if (pane !== origin) pane.reveal();
    }
    this.markFigures();
  },

  markFigures() {
    for (const item of document.querySelectorAll(".item")) {
      item.classList.toggle("match", this.key !== "" && item.dataset.key === this.key);
    }
  },
};

// A link to a line of the source.
function placeLink(place) {
  if (!keyOf(place)) return null;
  const onclick = () => {
    code.select(keyOf(place));
    code.source.list.focus({ preventScroll: true });
    byId("code").scrollIntoView();
  };
  const file = place.file === data.facts.place.file ? "line " : `${place.file.split(/[/\\]/).at(-1)}:`;
  return html("button", { class: "place", type: "button", onclick }, file + place.line);
}
