/** The Model view: keeps the sampled steps of the latest run, and asks for samples while its tab is open. */

import * as vscode from "vscode";

import { DEBUG_TYPE } from "./configuration";
import type { FromModelPage, Sample, ToModelPage } from "./shared/samples";
import { page } from "./webview";

const MAX_MODELS = 8;
const BATCH_MS = 200;

class ModelView {
  private panel?: vscode.WebviewPanel;
  private readonly sessions = new Set<vscode.DebugSession>();
  private readonly models = new Map<string, Sample[]>();
  private isUpdateDue = false;
  /** The key of the model that each session sampled last, which is the one that it is training. */
  private readonly training = new WeakMap<vscode.DebugSession, string>();
  private stoppedIn?: string;

  constructor(private readonly extension: vscode.Uri) {}

  show(): void {
    if (this.panel) {
      this.panel.reveal();
      return;
    }
    const scripts = vscode.Uri.joinPath(this.extension, "out", "page");
    const media = vscode.Uri.joinPath(this.extension, "media");
    this.panel = vscode.window.createWebviewPanel("tf-dap.model", "Model", vscode.ViewColumn.Beside, {
      enableScripts: true,
      enableForms: false,
      localResourceRoots: [scripts, media],
    });
    const { webview } = this.panel;
    const script = vscode.Uri.joinPath(scripts, "health.js");
    webview.html = page(webview, "Model", script, vscode.Uri.joinPath(media, "model.css"));
    webview.onDidReceiveMessage((message: FromModelPage) => this.receive(message));
    this.panel.onDidDispose(() => {
      this.panel = undefined;
      this.askAll();
    });
    this.askAll();
  }

  /** A session can take requests. The first of a run replaces the last run's samples. */
  started(session: vscode.DebugSession): void {
    if (this.sessions.size === 0) {
      this.models.clear();
    }
    this.sessions.add(session);
    if (this.panel) {
      this.askAll();
    }
    this.update();
  }

  ended(session: vscode.DebugSession): void {
    this.sessions.delete(session);
    this.update();
  }

  add(session: vscode.DebugSession, sample: Sample): void {
    const key = `${session.id} ${String(sample.model)}`;
    this.models.set(key, [...(this.models.get(key) ?? []), sample]);
    this.training.set(session, key);
    for (const oldest of [...this.models.keys()].slice(0, -MAX_MODELS)) {
      this.models.delete(oldest);
    }
    this.update();
  }

  stopped(session: vscode.DebugSession): void {
    this.stoppedIn = this.training.get(session);
    this.update();
  }

  private askAll(): void {
    for (const session of this.sessions) {
      // It fails only for a program that is ending.
      session.customRequest("modelWatch", { enabled: this.panel !== undefined }).then(undefined, () => undefined);
    }
  }

  private async receive(message: FromModelPage): Promise<void> {
    if (message.type === "ready") {
      this.update();
      return;
    }
    const selection = new vscode.Range(message.line - 1, 0, message.line - 1, 0);
    await vscode.window.showTextDocument(vscode.Uri.file(message.path), { selection, viewColumn: vscode.ViewColumn.One });
  }

  private update(): void {
    if (this.isUpdateDue) {
      return;
    }
    this.isUpdateDue = true;
    setTimeout(() => {
      this.isUpdateDue = false;
      const message: ToModelPage = { models: [...this.models.values()], isRunning: this.sessions.size > 0 };
      if (this.panel && this.stoppedIn !== undefined) {
        message.stoppedIn = [...this.models.keys()].indexOf(this.stoppedIn);
        this.stoppedIn = undefined;
      }
      void this.panel?.webview.postMessage(message);
    }, BATCH_MS);
  }
}

export function registerModelView(extension: vscode.Uri): vscode.Disposable[] {
  const view = new ModelView(extension);
  return [
    vscode.commands.registerCommand("tf-dap.showModel", () => {
      view.show();
    }),
    vscode.debug.registerDebugAdapterTrackerFactory(DEBUG_TYPE, {
      createDebugAdapterTracker: (session) => ({
        onDidSendMessage({ event, body }: { event?: string; body?: unknown }) {
          if (event === "initialized") {
            view.started(session);
          } else if (event === "modelSample") {
            view.add(session, body as Sample);
          } else if (event === "stopped") {
            view.stopped(session);
          }
        },
        onWillStopSession() {
          view.ended(session);
        },
      }),
    }),
  ];
}
