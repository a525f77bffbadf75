// Asks the server, and keeps each part of the page in step with the latest question.

import { fill, h } from "./dom.js";
import { queryOf } from "./state.js";

export async function ask(route, parameters = {}, signal = null) {
  const reply = await fetch(`api/${route}?${queryOf(parameters)}`, { signal });
  const body = await reply.json();
  if (!reply.ok) throw new Error(body.error);
  return body;
}

const feeds = [];

/** Resolves once no part of the page is waiting for an answer. */
export const settled = () => Promise.all(feeds.map((feed) => feed.working));

/** One route's answers, drawn into a container. One request is out at a time, and the latest wish wins. */
export class Feed {
  data = null;
  working = null;
  #wish = null;
  #asked = null;
  #shown = null;

  constructor(route, container, draw, onAnswer = () => {}) {
    Object.assign(this, { route, container, draw, onAnswer });
    feeds.push(this);
  }

  /** `stamp` is that of the runs which the answer rests on. `look` is what else the drawing depends on. */
  show(parameters, stamp, look = null) {
    this.#wish = { parameters, stamp, look, question: queryOf(parameters) };
    // Another question's answer is dimmed and not offered. A live refresh goes unnoticed.
    if (this.#asked?.question !== this.#wish.question) {
      this.data = null;
      this.container.setAttribute("aria-busy", "true");
    }
    this.#paint();
    if (!this.#isCurrent()) this.working ??= this.#fetch();
  }

  #isCurrent() {
    return this.#asked?.question === this.#wish.question && this.#asked.stamp === this.#wish.stamp;
  }

  async #fetch() {
    let answer;
    do {
      const wish = this.#wish;
      answer = await ask(this.route, wish.parameters).catch((error) => error);
      this.#asked = wish;
    } while (this.#asked.question !== this.#wish.question);
    this.working = null;
    if (answer.searched < 1) this.#asked = { ...this.#asked, stamp: "partial" }; // Asking again goes on.
    this.container.setAttribute("aria-busy", "false");
    this.data = answer instanceof Error ? null : answer;
    if (answer instanceof Error) this.#complain(answer);
    else this.#paint();
    this.onAnswer();
    if (!this.#isCurrent()) this.working ??= this.#fetch();
  }

  #paint() {
    if (!this.data) return;
    const key = JSON.stringify([this.data, this.#wish.question, this.#wish.look]);
    if (key === this.#shown) return;
    this.#shown = key;
    fill(this.container, this.draw(this.data, this.#wish.parameters, this.#wish.look));
  }

  #complain(error) {
    this.#shown = null;
    const message = error instanceof TypeError ? "The viewer's server does not answer." : error.message;
    fill(this.container, h("p.problem", { role: "alert" }, message, " ", h("a", { href: "./" }, "Start over")));
  }
}
