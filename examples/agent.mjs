// Runs the file that `playalike export` writes. It is the reference for ports to other engines.

const NUMERAL = /^([+\-−]?)(?=\.?\d)(0|[1-9]\d*|)(?:\.(\d*))?(?:[eE]([+-]?\d{1,9}))?$/;

// The text that identifies a label: 1, 1.0 and true are one, for numbers of any size.
export function canonicalizeLabel(value) {
  const text = String(value).trim().normalize("NFC").replace(/\p{Zs}/gu, " ");
  if (/^(true|false)$/i.test(text)) return /^t/i.test(text) ? "1" : "0";
  const [, sign, integer, fraction, exponent] = NUMERAL.exec(text) ?? [];
  // "1e3" is more often an identifier than a number.
  const isIdentifier = /^\d/.test(exponent ?? "") && !fraction;
  if (sign === undefined || isIdentifier || Math.abs(exponent ?? 0) > 400) return text;
  const point = integer.length + Number(exponent ?? 0);
  const digits = "0".repeat(Math.max(0, -point)) + (integer + (fraction ?? "")).padEnd(point, "0");
  const whole = digits.slice(0, Math.max(0, point)).replace(/^0+/, "") || "0";
  const magnitude = `${whole}.${digits.slice(Math.max(0, point))}`.replace(/\.?0*$/, "");
  return (sign && sign !== "+" && magnitude !== "0" ? "-" : "") + magnitude;
}

// Ignores letter case, spacing and a decimal comma. A single letter keeps its case.
function loosenLabel(label) {
  if (/^-?\d+,\d+$/.test(label)) return canonicalizeLabel(label.replace(",", "."));
  return [...label].length > 1 ? label.replace(/\s+/g, " ").toUpperCase().toLowerCase() : label;
}

// Returns a function from a value to the one of `labels` that it stands for.
function indexLabels(labels) {
  const exact = new Set(labels);
  const groups = [...Map.groupBy(exact, canonicalizeLabel)].filter(([, group]) => group.length === 1);
  const canonical = new Map(groups.map(([key, [label]]) => [key, label]));
  const loose = new Map(groups.map(([key, [label]]) => [loosenLabel(key), label]));
  if (loose.size < exact.size) loose.clear();
  return (value) => {
    if (exact.has(String(value))) return String(value);
    const key = canonicalizeLabel(value);
    return canonical.get(key) ?? loose.get(loosenLabel(key));
  };
}

export class Agent {
  memory = 0;
  fallbacks = 0;

  constructor(file, random = Math.random) {
    if (file.format !== 1) throw new Error(`This runs format 1, not ${file.format}.`);
    const byLabels = (list) => new Map(list.map((each) => [JSON.stringify(each.labels), each]));
    Object.assign(this, { file, random });
    this.states = byLabels(file.states);
    this.situations = byLabels(file.situations);
    const indexColumn = (column, i) => [column, indexLabels(file.states.map((state) => state.labels[i]))];
    this.finders = new Map(file.state_columns.map(indexColumn));
  }

  reset() {
    this.memory = 0;
  }

  // `state` maps columns to labels, or to numbers where they have bins. `legal` lists numbers of
  // `file.actions`. Returns the action's labels.
  act(state, legal) {
    const known = this.states.get(this.#key(state, this.file.state_columns));
    const node = known && this.file.nodes[known.nodes[this.memory] ?? known.usual];
    const situation = this.situations.get(this.#key(state, this.file.situation_columns));
    for (const wheel of [node, known?.average, situation?.average, this.file.average]) {
      const action = wheel && this.#spin(wheel, legal);
      if (action === undefined) continue;
      const lost = wheel === node && !(this.memory in known.nodes) && Object.keys(known.nodes).length > 1;
      if (wheel !== node || lost) this.fallbacks += 1;
      this.memory = node?.memory_after[action] ?? this.memory;
      return this.file.actions[action];
    }
    throw new Error("The agent knows none of the legal actions.");
  }

  #key(state, columns) {
    const label = (column) => {
      if (!Object.hasOwn(this.file.bins, column)) return this.finders.get(column)(state[column]);
      const { edges, labels } = this.file.bins[column];
      return labels[edges.filter((edge) => edge <= state[column]).length];
    };
    return JSON.stringify(columns.map(label));
  }

  #spin({ actions, chances }, legal) {
    const allowed = [...actions.keys()].filter((i) => legal?.includes(actions[i]) ?? true);
    if (allowed.length === 0) return undefined;
    let left = this.random() * allowed.reduce((sum, i) => sum + chances[i], 0);
    return actions[allowed.find((i) => (left -= chances[i]) < 0) ?? allowed.at(-1)];
  }
}
