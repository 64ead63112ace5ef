/** One viewer tab. It passes the page's questions to the debugger, and the debugger's news to the page. */

import * as vscode from "vscode";

import type { FromPage, Point, Query, Subject, ToPage } from "../shared/messages";
import { page } from "../webview";
import { Follower, messageOf } from "./follower";

const QUERIES: readonly Query[] = ["tensorSelect", "tensorRead", "tensorFind"];
const MAX_POINTS = 100_000;
const BATCH_MS = 200;

export class Panel {
  private readonly panel: vscode.WebviewPanel;
  /** Kept here too, because VS Code reloads the page when its tab moves to another window. */
  private points: Point[] = [];
  private unsent: Point[] = [];
  private isOpen = true;

  constructor(
    extension: vscode.Uri,
    readonly follower: Follower,
    column: vscode.ViewColumn,
    onClose: () => void,
  ) {
    const [scripts, media] = [vscode.Uri.joinPath(extension, "out", "page"), vscode.Uri.joinPath(extension, "media")];
    this.panel = vscode.window.createWebviewPanel("tf-dap.tensor", follower.expression, column, {
      enableScripts: true,
      enableForms: false,
      retainContextWhenHidden: true,
      localResourceRoots: [scripts, media],
    });
    const { webview } = this.panel;
    const script = vscode.Uri.joinPath(scripts, "main.js");
    webview.html = page(webview, "Tensor viewer", script, vscode.Uri.joinPath(media, "viewer.css"));
    webview.onDidReceiveMessage((message: FromPage) => this.receive(message));
    follower.onState = () => {
      this.post({ type: "state", state: follower.state });
    };
    follower.onPoint = (point) => {
      this.addPoint(point);
    };
    this.panel.onDidDispose(() => {
      this.isOpen = false;
      follower.close();
      onClose();
    });
  }

  get column(): vscode.ViewColumn | undefined {
    return this.panel.viewColumn;
  }

  reveal(): void {
    this.panel.reveal();
  }

  private async receive(message: FromPage): Promise<void> {
    const { follower } = this;
    if (message.type === "ready") {
      this.unsent = [];
      this.post({ type: "state", state: follower.state });
      this.post({ type: "points", points: this.points, fresh: true });
    } else if (message.type === "track") {
      const sample = follower.state.history.at(-1);
      await (message.on && sample ? follower.track(sample.path, sample.line, false) : follower.untrack());
    } else if (message.type === "export") {
      await this.export(message.format, message.subject);
    } else if (QUERIES.includes(message.command)) {
      try {
        this.post({ type: "answer", id: message.id, body: await follower.request(message.command, message.arguments) });
      } catch (error) {
        this.post({ type: "answer", id: message.id, error: messageOf(error) });
      }
    }
  }

  private async export(format: "npy" | "csv", subject: Subject): Promise<void> {
    const { expression, folder } = this.follower;
    const name = `${expression.replace(/[^\p{L}\p{N}_]+/gu, "_").slice(0, 60)}.${format}`;
    const file = await vscode.window.showSaveDialog({
      defaultUri: folder && vscode.Uri.joinPath(folder, name),
      filters: { [format === "npy" ? "NumPy array" : "CSV"]: [format] },
      saveLabel: "Export",
    });
    if (file) {
      await this.follower.export(subject, file.fsPath);
    }
  }

  /** In batches, because a small model takes a thousand steps a second. */
  private addPoint(point?: Point): void {
    if (!point || this.points.length >= MAX_POINTS) {
      this.points = point ? [...halved(this.points), point] : [];
      this.unsent = [];
      this.post({ type: "points", points: this.points, fresh: true });
      return;
    }
    this.points.push(point);
    if (this.unsent.push(point) === 1) {
      setTimeout(() => {
        this.post({ type: "points", points: this.unsent.splice(0), fresh: false });
      }, BATCH_MS);
    }
  }

  private post(message: ToPage): void {
    if (this.isOpen) {
      void this.panel.webview.postMessage(message);
    }
  }
}

/** Drops every other step, but never the one at which NaN or Inf first shows. */
function halved(points: Point[]): Point[] {
  const firstFault = points.findIndex(({ statistics }) => statistics.nan + statistics.inf > 0);
  return points.filter((_, index) => index % 2 === 0 || index === firstFault);
}
