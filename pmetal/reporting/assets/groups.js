// Lets the reader browse groups. Text from a model or a dataset is only ever added as a text node.
"use strict";

const FILTERS = {
  all: () => true,
  spread: (group) => group.spread,
  equal: (group) => !group.spread,
  truncated: (group) => group.samples.some((sample) => sample.truncated),
  failed: (group) => group.samples.some((sample) => Object.keys(sample.failures).length),
};

const byId = (id) => document.getElementById(id);
const number = (value) => (value === null ? "none" : String(+value.toPrecision(3)));
const tone = ({ advantage }) => (advantage > 0 ? "good" : advantage < 0 ? "bad" : "level");
const rank = (sample) => sample.reward ?? -Number.MAX_VALUE;
const ranked = (group) => group.samples.toSorted((a, b) => rank(b) - rank(a));
const shownText = (sample) => sample.transcript ?? sample.text;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

// Returns the last turn of a rendered prompt, without the chat template's markers.
function question(prompt) {
  const turns = prompt.split(/<\|channel\|?>\w*|<\|[^<>\s]*>|<\w+\|>|<\/?think>|<\w+_of_\w+>|\[\/?(?:INST|THINK|SYSTEM_PROMPT)\]/);
  const bare = turns.map((turn) => turn.replace(/^\s*(system|user|assistant|model)\b:?/i, "").trim());
  const text = bare.findLast(Boolean) ?? "";
  return text.length > 110 ? `${text.slice(0, 110)}…` : text;
}

function sampleCard(sample) {
  const tags = [
    ...Object.entries(sample.terms).map(([name, value]) => `${name} ${number(value)}`),
    ...Object.entries(sample.extra).map(([name, value]) => `${name}: ${value}`),
  ];
  const advantage = `advantage ${sample.advantage > 0 ? "+" : ""}${number(sample.advantage)}`;
  const facts = element(
    "div",
    "facts",
    element("b", tone(sample), `Reward ${number(sample.reward)}`),
    element("span", "reasons", sample.reasons.join(" ")),
    ...tags.map((tag) => element("span", "tag", tag)),
    element("span", `tag ${tone(sample)}`, advantage),
    sample.length !== null && element("small", "", `${sample.length} tokens`),
  );
  return element("article", "card sample", facts, element("pre", "", shownText(sample)));
}

function showGroup(group, button) {
  for (const other of byId("group-list").children) other.ariaPressed = other === button;
  const effect = group.spread
    ? "Completions above the group's mean are made likelier, and those below less likely."
    : "No completion earned more than another, so every advantage in this group is 0.";
  const facts = element(
    "div",
    "facts",
    element("b", "", "Prompt"),
    element("small", "reasons", effect),
    group.gold !== null && element("span", "tag", `gold ${group.gold}`),
  );
  const prompt = element("div", "card prompt", facts, element("pre", "", group.prompt));
  byId("group").replaceChildren(prompt, ...ranked(group).map(sampleCard));
}

function groupButton(group) {
  const rewards = group.samples.map((sample) => sample.reward).filter((reward) => reward !== null);
  const mean = rewards.length ? rewards.reduce((a, b) => a + b) / rewards.length : null;
  const dots = ranked(group).map((sample) => element("span", `dot ${tone(sample)}`));
  const strip = element("span", "dots", ...dots, element("small", "", `mean ${number(mean)}`));
  const button = element("button", "card", question(group.prompt), strip);
  button.onclick = () => showGroup(group, button);
  return button;
}

function startBrowser() {
  let groups, steps;
  let wanted = data.step ?? Infinity;

  function showStep() {
    const step = steps[byId("step").value];
    byId("step-label").value = steps.length ? `Step ${step.toLocaleString()}` : "No step";
    const listed = groups.filter((group) => group.step === step);
    byId("group-list").replaceChildren(...listed.map(groupButton));
    byId("group").replaceChildren(element("p", "empty", "No group matches."));
    byId("group-list").children[Math.max(0, listed.findIndex(FILTERS.spread))]?.click();
  }

  function select() {
    const run = data.runs[byId("run").value];
    const needle = byId("search").value.toLowerCase();
    const texts = (group) => [group.prompt, ...group.samples.map(shownText)];
    groups = run.groups
      .filter(FILTERS[byId("filter").value])
      .filter((group) => texts(group).some((text) => text.toLowerCase().includes(needle)));
    steps = [...new Set(groups.map((group) => group.step))].sort((a, b) => a - b);
    const distances = steps.map((step) => Math.abs(step - Math.min(wanted, run.steps)));
    byId("step").max = Math.max(0, steps.length - 1);
    byId("step").value = distances.indexOf(Math.min(...distances));
    const held = new Set(run.groups.map((group) => group.step)).size;
    byId("coverage").textContent =
      held < run.steps
        ? `This page holds ${held} of ${run.steps.toLocaleString()} steps. For another, use pmetal report --step N.`
        : "";
    showStep();
  }

  data.runs.forEach((run, index) => run.groups.length && byId("run").add(new Option(run.name, index)));
  byId("run").hidden = data.runs.length === 1;
  byId("run").onchange = byId("filter").onchange = byId("search").oninput = select;
  byId("step").oninput = () => {
    wanted = steps[byId("step").value] ?? wanted;
    showStep();
  };
  addEventListener("step", ({ detail }) => {
    if (!data.runs[detail.run].groups.length) return;
    byId("run").value = detail.run;
    wanted = detail.step;
    select();
    byId("groups").scrollIntoView({ behavior: "smooth" });
  });
  select();
}

if (byId("groups")) startBrowser();
