// Puts the page together.

function drawRows(rows) {
  return rows.flatMap(([topic, text, place], i) => [
    ...(rows[i - 1]?.[0] === topic ? [] : [html("dt", {}, topic)]),
    html("dd", {}, `${text} `, placeLink(place)),
  ]);
}

function drawFigures({ work, waves, occupancy, ...launch }) {
  return [
    [work?.bound ?? "not run", work ? "is the bound" : "at these sizes"],
    [waves ? `${+(waves.iterations / waves.at_once).toFixed(2) || "< 0.01"}` : "–", "waves"],
    [`${occupancy.blocks_per_multiprocessor} × ${launch.threads}`, "blocks × threads / SM"],
    [String(launch.registers), `registers, ${launch.spill_bytes ? `${launch.spill_bytes} B spilled` : "no spills"}`],
    [kibibytes(launch.shared_bytes), "shared memory"],
  ].map(([figure, meaning]) => html("div", {}, html("b", {}, figure), html("span", {}, meaning)));
}

function showLaunch(number) {
  const launch = data.facts.launches[number];
  [...byId("launches").children].forEach((button, i) => button.setAttribute("aria-pressed", i === number));
  byId("figures").replaceChildren(...drawFigures(launch));
  byId("decisions").replaceChildren(...drawRows([["entry", launch.name, launch.place], ...data.launchRows[number]]));
  byId("roofline").replaceChildren(...drawRoofline(launch));
  byId("shared").replaceChildren(...drawSharedMemory(launch));
  byId("schedule").replaceChildren(...drawSchedule(launch));
  code.markFigures();
  code.showEntry(launch.name);
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
}

byId("kernel").append(data.facts.kernel);
byId("values").append([data.facts.target, data.values].filter(Boolean).join(" · "));
byId("doc").append(data.facts.doc.split("\n\n")[0]);
byId("overview").append(...drawRows(data.rows));
byId("theme").addEventListener("click", switchTheme);
code.start();
if (data.facts.launches.length > 1) {
  byId("launches").append(...data.facts.launches.map((launch, i) => html(
    "button", { type: "button", onclick: () => showLaunch(i) }, `${i}: ${launch.kernels.join(" + ")}${launch.place ? `, line ${launch.place.line}` : ""}`,
  )));
}
if (data.facts.launches.length) showLaunch(0);
else for (const section of document.querySelectorAll("section:not(#code)")) section.hidden = true;
