// Keeps one answer from the server up to date, through any outage.

const PERIOD = 1000;
// After a slow answer it rests this many times as long, so a large job is asked about less often.
const REST = 4;
const LONGEST_REST = 10_000;
const PATIENCE = 20_000;

export class Feed {
  /** The last good answer. It outlasts an outage, but not a refusal. */
  data;
  /** {status, message} if the last try failed. Status 0 is the dashboard's own server. */
  error;
  #url;
  #revision;
  #timer;
  #isAsking = false;

  constructor(onChange) {
    this.onChange = onChange;
    document.addEventListener("visibilitychange", () => this.#ask());
  }

  /** Given a `revision`, it asks once for each, and not every second. No `name` stops it. */
  follow(name, parameters, revision) {
    const url = name && `api/${name}?${new URLSearchParams(parameters)}`;
    if (url === this.#url && revision === this.#revision) return;
    if (url !== this.#url) this.data = this.error = undefined;
    [this.#url, this.#revision] = [url, revision];
    this.#ask();
  }

  async #ask() {
    if (this.#isAsking || !this.#url || document.hidden) return;
    clearTimeout(this.#timer);
    const [url, revision, started] = [this.#url, this.#revision, performance.now()];
    this.#isAsking = true;
    const { data, error } = await get(url);
    this.#isAsking = false;
    if (url !== this.#url) return this.#ask();

    this.error = error;
    if (!isOutage(error)) this.data = data;
    if (error || revision === undefined || revision !== this.#revision) {
      const rest = error ? 0 : Math.min(REST * (performance.now() - started), LONGEST_REST);
      this.#timer = setTimeout(() => this.#ask(), Math.max(PERIOD, rest));
    }
    this.onChange();
  }
}

export const isOutage = (error) => error && (error.status === 0 || error.status >= 500);

async function get(url) {
  try {
    const reply = await fetch(url, { signal: AbortSignal.timeout(PATIENCE) });
    const body = await reply.json();
    return reply.ok ? { data: body } : { error: { status: reply.status, message: body.error } };
  } catch {
    return { error: { status: 0, message: "the dashboard's server does not answer" } };
  }
}
