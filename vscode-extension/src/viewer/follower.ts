/** Follows one expression through a debug session, and through the next one once that has ended. */

import * as path from "node:path";
import * as vscode from "vscode";

import type { Point, Sample, State, Tracked } from "../shared/messages";

interface Frame {
  id: number;
  name: string;
  source?: { path?: string };
}

export interface DebugEvent {
  event?: string;
  body?: unknown;
}

export class Follower {
  state: State;
  onState?: () => void;
  /** With no point, a new track has begun. */
  onPoint?: (point?: Point) => void;

  /** The function in which the user chose the expression. Elsewhere the name may mean something else. */
  private home?: Frame;
  private frameId?: number;
  private exporting = new Set<string>();
  /** Counts stops and resumes, so that a late answer about an earlier stop is dropped. */
  private moment = 0;

  constructor(
    private session: vscode.DebugSession,
    readonly expression: string,
  ) {
    this.state = { expression, history: [], program: "running" };
  }

  get folder(): vscode.Uri | undefined {
    return this.session.workspaceFolder?.uri;
  }

  canFollow(session: vscode.DebugSession): boolean {
    if (this.state.program === "ended" && session.id !== this.session.id) {
      this.begin(session);
    }
    return session.id === this.session.id;
  }

  async request<Body>(command: string, fields: object): Promise<Body> {
    if (this.state.program === "ended") {
      throw new Error("The program has ended, and its values with it.");
    }
    return (await this.session.customRequest(command, fields)) as Body;
  }

  /** With no frame given, it takes the innermost one of its home function. */
  async openIn(threadId: number, frameId?: number): Promise<void> {
    const moment = ++this.moment;
    await this.open(moment, async () => {
      const { stackFrames } = await this.request<{ stackFrames: Frame[] }>("stackTrace", { threadId });
      this.home = stackFrames.find((frame) => frame.id === frameId) ?? this.home;
      const isHome = ({ name, source }: Frame) => name === this.home?.name && source?.path === this.home.source?.path;
      return frameId ?? (stackFrames.find(isHome) ?? stackFrames[0])?.id;
    });
  }

  async track(file: string, line: number, after: boolean): Promise<void> {
    await this.attempt(async () => {
      const fields = { expression: this.expression, path: file, line, after };
      const placed = await this.request<{ line: number }>("tensorTrack", fields);
      this.onPoint?.();
      this.update({ track: { place: `${path.basename(file)}:${String(placed.line)}`, on: true } });
    });
  }

  async untrack(): Promise<void> {
    await this.attempt(async () => {
      await this.request("tensorTrack", { expression: this.expression });
      this.update({ track: this.state.track && { ...this.state.track, on: false } });
    });
  }

  async export(fields: object, file: string): Promise<void> {
    await this.attempt(async () => {
      this.exporting.add(file);
      this.update({ notice: `Writing ${file}…` });
      await this.request("tensorExport", { ...fields, path: file });
    });
  }

  close(): void {
    this.request("tensorClose", { expression: this.expression }).catch(() => undefined);
  }

  /** Besides DAP's events there is "edited": the user may have changed a value during this stop. */
  hear(session: vscode.DebugSession, { event, body }: DebugEvent): void {
    // Restart keeps the session's id.
    if (event === "initialized" && (this.state.program === "ended" || session.id === this.session.id)) {
      this.begin(session);
    }
    if (session.id !== this.session.id || this.state.program === "ended") {
      return;
    }
    if (event === "stopped") {
      void this.openIn((body as { threadId: number }).threadId);
    } else if (event === "terminated") {
      this.moment++;
      this.update({ program: "ended", track: this.state.track && { ...this.state.track, on: false } });
    } else if (event === "continued") {
      this.moment++;
      this.frameId = undefined;
      this.update({ program: "running" });
    } else if (event === "tensorTracked") {
      this.hearTracked(body as Tracked);
    } else if (event === "tensorExported") {
      const { path: file, error } = body as { path: string; error?: string };
      if (this.exporting.delete(file)) {
        this.update({ notice: error ?? `Wrote ${file}` });
      }
    } else if (event === "edited" && this.frameId !== undefined) {
      void this.open(this.moment, () => Promise.resolve(this.frameId));
    }
  }

  private begin(session: vscode.DebugSession): void {
    this.session = session;
    this.frameId = undefined;
    this.state = { expression: this.expression, history: [], program: "running" };
    this.onPoint?.();
    this.onState?.();
  }

  private hearTracked({ expression, step, statistics, error }: Tracked): void {
    if (expression !== this.expression) {
      return;
    }
    if (statistics) {
      this.onPoint?.({ step, statistics });
    }
    if (this.state.track && this.state.track.problem !== error) {
      this.update({ track: { ...this.state.track, problem: error } });
    }
  }

  private async open(moment: number, chooseFrame: () => Promise<number | undefined>): Promise<void> {
    let changes: Partial<State>;
    try {
      const frameId = await chooseFrame();
      if (moment !== this.moment) {
        return;
      }
      this.frameId = frameId;
      const { history } = await this.request<{ history: Sample[] }>("tensorOpen", {
        expression: this.expression,
        frameId,
      });
      changes = { history, problem: undefined };
    } catch (error) {
      changes = { problem: messageOf(error) };
    }
    if (moment === this.moment) {
      this.update({ ...changes, program: "stopped", notice: undefined });
    } else if (changes.history) {
      this.update({ history: changes.history });
    }
  }

  private async attempt(action: () => Promise<void>): Promise<void> {
    try {
      await action();
    } catch (error) {
      this.update({ notice: messageOf(error) });
    }
  }

  private update(changes: Partial<State>): void {
    this.state = { ...this.state, ...changes };
    this.onState?.();
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
