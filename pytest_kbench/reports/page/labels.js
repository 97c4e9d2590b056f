// What a person adds to a trial: a label, or a test made from it.

const unsaved = new Map(); // why, by trial
let saving = Promise.resolve();

async function saveLabel(trial, label, note) {
  await (saving = saving.then(() => ask("label", { trials: [nameOf(trial)], label, note }))
    .then(() => unsaved.delete(trial.identity), ({ message }) => unsaved.set(trial.identity, message)));
  await viewer.sync();
  render();
}

function labelTools({ trial, result, events, side }) {
  const now = () => opened.read[side].trial, note = () => byId(`note-${side}`).value;
  const mark = (label) => button(`.chip.${label}`, () => arriving || saveLabel(now(), now().label === label ? null : label, note()),
    [`${OUTCOMES[label].sign} ${label === "pass" ? "Pass" : "Fail"}`], { id: `label-${label}-${side}`, "aria-pressed": String(trial.label === label) });
  const opinion = trial.judged ? `The judge said ${trial.judged}.` : `The trial ${trial.outcome === "pass" ? "passed" : "did not pass"}.`;
  return h(".label", { role: "group", "aria-label": "Your label" },
    h(".toolbar", h("span.quiet", "Your label"), mark("pass"), mark("fail"),
      h("input", {
        id: `note-${side}`, value: trial.note, maxlength: 10000, placeholder: "Why?  n", "aria-label": "Note",
        onchange: () => now().label && saveLabel(now(), now().label, note()), onkeydown: (event) => event.key === "Enter" && event.target.blur(),
      }),
      button("", () => testDialog(now(), result, events ?? [], note()), "Make this a test", { id: `new-test-${side}` })),
    unsaved.has(trial.identity) ? h("p.alarm", { role: "alert" }, `Not saved: ${plain(unsaved.get(trial.identity))}`)
      : isDisputed(trial) && h("p.alarm", `You disagree. ${opinion}`));
}

function agreementCard(run) {
  const labelled = run.trials.filter((trial) => trial.label), disputed = labelled.filter(isDisputed).length;
  const unlabelled = run.trials.filter((trial) => trial.judged && !trial.label).length;
  const rates = Object.entries(run.agreement).filter(([, rate]) => rate).map(([label, { agreed, of, interval }]) =>
    [`on your ${label === "pass" ? "passes" : "fails"}`, intervalBar(agreed / of, interval), percent(agreed / of), h("span.quiet", `${agreed}/${of}`)]);
  const reviewing = { ...view(), show: "", order: "review", run: runs.length > 1 && run.letter };
  const [first] = labelled.length + unlabelled ? shownInstances(reviewing) : [];
  return labelled.length + unlabelled > 0 && h("section.card", { "aria-label": "Labels" }, h("h2", rates.length ? "The judge agrees" : "Labels"),
    rates.length > 0 && table(null, rates),
    quiet(`${whole(labelled.length)} labelled, ${counted(disputed, "disagreement")}, ${whole(unlabelled)} judged and not labelled.`),
    run.labelFiles.map(({ name, path }) => quiet("In ", h("code", plain(path)), rates.length > 0 && [", for ", h("code", `kbench judge validate ${shellWord(name)}`)])),
    first && h(".foot", h("a.button", { href: instanceLink(first, reviewing) }, disputed ? "Review, disagreements first" : "Review")));
}

function testDialog(trial, result, events, note) {
  const good = (trial.label ?? trial.outcome) === "pass", said = h("p", { role: "status" });
  const tools = [...new Set(events.filter((event) => event.type === "tool_call" && event.toolName).map((event) => event.toolName))];
  const field = (label, control) => h("label", h("span.quiet", label), control);
  const wishes = tools.map(() => h("select", [["", "may be called"], ["called", "must be called"], ["not_called", "must not be called"]]
    .map(([value, text]) => h("option", { value, selected: good && value === "called" }, text))));
  const submit = async (event) => {
    event.preventDefault();
    const wished = (wish) => tools.filter((_, index) => wishes[index].value === wish);
    const test = { ...Object.fromEntries(new FormData(event.target)), called: wished("called"), not_called: wished("not_called") };
    try {
      const { file, command, warning } = await ask("test", { trials: [nameOf(trial)], test });
      put(dialog, h("h2", "Written"), h("p", { role: "status" }, h("code", plain(file)), " holds the test. Run it with ", h("code", command)),
        warning && h("p.alarm", warning), h(".foot", button("", () => dialog.close(), "Close"))).querySelector("button").focus();
    } catch (error) {
      put(said, h("span.alarm", `Not written: ${plain(error.message)}`));
    }
  };
  const id = `${trial.instanceId.replace(/[^\w-]+/g, "-").replace(/^[-_]+/, "").slice(0, 50) || "trial"}-again`;
  const dialog = h("dialog.new-test", { "aria-label": "Make this a test", onclose: () => dialog.remove() },
    h("form", { onsubmit: submit }, h("h2", "Make this a test"), quiet("A scenario that asks the same again. What must hold?"),
      field("Id", h("input", { name: "id", value: id, required: true })),
      field("The answer contains", h("input", { name: "contains" })),
      tools.map((tool, index) => field(plain(tool), wishes[index])),
      field("A criterion, for the judge", h("textarea", { name: "criteria", rows: 3 }, result.judge?.criterion ?? result.benchmarkResult?.criterion ?? "")),
      note && quiet(`Your note: ${note}`), said,
      h(".foot", h("button", "Write the scenario"), button("", () => dialog.close(), "Cancel"))));
  document.body.append(dialog);
  dialog.showModal();
}
